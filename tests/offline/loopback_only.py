"""An audit hook that refuses every connection and name look-up that would leave loopback.

Libraries swallow connection errors, so each refusal is also written to a file that fails the test.
"""

import ipaddress
import os
import socket
import sys

LOG_VARIABLE = "EXPORT_PIPELINE_TEST_REFUSALS"
_SENDS = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_LOOKUPS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}


def is_local(host):
    host = os.fsdecode(host or "")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in ("", "localhost", socket.gethostname())
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def record(attempt):
    with open(os.environ[LOG_VARIABLE], "a") as log:  # noqa: PTH123
        log.write(f"{attempt}\n")


def install():
    sys.addaudithook(_check)


def _check(event, arguments):
    if event in _SENDS and isinstance(arguments[1], tuple):  # Unix sockets have paths.
        host = arguments[1][0]
    elif event in _LOOKUPS:
        host = arguments[0]
    else:
        return
    if isinstance(host, str | bytes) and not is_local(host):
        record(f"{event} {host}")
        raise ConnectionRefusedError(f"Tests may not leave loopback: {event} {host}")
