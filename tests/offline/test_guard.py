"""Nothing here opens a socket to another host: those attempts are audit events raised by hand."""

import os
import socket
import subprocess
import sys
import urllib.parse

import pytest

from tests.offline import loopback_only

ELSEWHERE = "192.0.2.1"


@pytest.mark.parametrize(
    ("host", "local"),
    [
        ("localhost", True),
        ("127.8.0.1", True),
        (b"::1", True),
        ("::ffff:127.0.0.1", True),
        (ELSEWHERE, False),
        ("2001:db8::1", False),
        ("localhost.invalid", False),
    ],
)
def test_what_counts_as_loopback(host, local):
    assert loopback_only.is_local(host) is local


def test_a_real_connection_is_stopped_before_it_is_made(guard, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
        server.setblocking(False)
        monkeypatch.setattr(loopback_only, "is_local", lambda host: False)
        with pytest.raises(ConnectionRefusedError, match="may not leave loopback"):
            client.connect(server.getsockname())
        with pytest.raises(BlockingIOError):
            server.accept()
    assert guard.refusals() == ["socket.connect 127.0.0.1"]


def test_a_name_look_up_is_refused(guard):
    with pytest.raises(ConnectionRefusedError):
        sys.audit("socket.getaddrinfo", "host.invalid", 443, 0, 0, 0)
    assert guard.refusals() == ["socket.getaddrinfo host.invalid"]


def test_a_subprocess_that_swallows_the_error_is_still_found_out(guard):
    script = (
        "import contextlib, sys\n"
        "with contextlib.suppress(OSError):\n"
        f"    sys.audit('socket.connect', None, ({ELSEWHERE!r}, 80))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert guard.refusals() == [f"socket.connect {ELSEWHERE}"]


def test_the_proxy_for_native_code_refuses_and_records(guard):
    proxy = urllib.parse.urlsplit(os.environ["https_proxy"])
    with socket.create_connection((proxy.hostname, proxy.port)) as client:
        client.sendall(b"CONNECT localhost:1 HTTP/1.1\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 403"
    assert guard.refusals() == ["proxy CONNECT localhost:1 HTTP/1.1"]
