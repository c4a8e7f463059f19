"""Sets the guard up for a test session."""

import os
import socketserver
import tempfile
import threading
from pathlib import Path

from tests.offline import loopback_only


class _DeadEnd(socketserver.StreamRequestHandler):
    """A proxy that forwards nothing, for native code (gRPC, TensorFlow), which no hook can see."""

    def handle(self):
        loopback_only.record(f"proxy {self.rfile.readline().decode(errors='replace').strip()}")
        self.wfile.write(b"HTTP/1.1 403 Tests may not leave loopback\r\n\r\n")


class Guard:
    def __init__(self):
        self._log = tempfile.NamedTemporaryFile("r+", prefix="refusals-")  # noqa: SIM115
        proxy = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _DeadEnd)
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{proxy.server_address[1]}"
        path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ.update(
            {loopback_only.LOG_VARIABLE: self._log.name},
            PYTHONPATH=os.pathsep.join(path),
            http_proxy=url,
            https_proxy=url,
            no_proxy="localhost,127.0.0.1,0.0.0.0,::1",
        )
        loopback_only.install()

    def refusals(self):
        """The attempts to leave loopback since the last call."""
        return self._log.read().splitlines()
