"""A proxy on loopback, which lends a test's object store the faults of a real one."""

import contextlib
import http.client
import http.server
import threading
from dataclasses import dataclass
from urllib.parse import urlsplit


@dataclass
class Exchange:
    method: str
    path: str
    request_headers: http.client.HTTPMessage
    status: int
    body: bytes
    pieces: object = None
    """What to send in place of `body`. If that is less, the connection is cut."""


@contextlib.contextmanager
def proxy(url, alter):
    """Yields its own URL. `alter` sees each `Exchange` with `url`, and may edit it."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def serve(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as upstream:
                upstream.request(self.command, self.path, sent, headers)
                got = upstream.getresponse()
                exchange = Exchange(self.command, self.path, self.headers, got.status, got.read())
            alter(exchange)
            length = got.headers["Content-Length"] if self.command == "HEAD" else len(exchange.body)
            self.send_response_only(exchange.status)
            for name, value in got.getheaders():
                if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                    self.send_header(name, value)
            self.send_header("Content-Length", length or 0)
            self.send_header("Connection", "close")
            with contextlib.suppress(ConnectionError):
                self.end_headers()
                for piece in exchange.pieces or [exchange.body]:
                    self.wfile.write(piece)

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
