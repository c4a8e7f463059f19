"""PyPI's GCS emulator on loopback, with two answers of the real service that it lacks.

It refuses a write whose `ifGenerationMatch` fails with 412, so races can be tested; and it answers
401 for any bucket named `locked`, as for wrong credentials. Run as `python gcs_emulator.py PORT`.
"""

import http.server
import io
import json
import logging
import re
import sys
import threading
from functools import partial
from urllib.parse import parse_qs, urlsplit

from gcp_storage_emulator.server import RequestHandler, Router
from gcp_storage_emulator.storage import Storage

_one_at_a_time = threading.Lock()


class _Memory(Storage):
    def _write_config_to_file(self):
        """The original dumps its whole state after every request."""


class _Handler(RequestHandler):
    def _serve(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:  # The client was killed.
            return
        self.rfile = io.BytesIO(body)
        with _one_at_a_time:
            if status := self._refusal(body):
                self.send_error(status)
            else:
                Router(self).handle(self.command)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def _refusal(self, body):
        url = urlsplit(self.path)
        bucket = re.search(r"/b/([^/]+)", url.path)
        if bucket and bucket[1] == "locked":
            return 401
        if bucket and bucket[1] not in self.storage.buckets:
            return 404
        if self.command == "POST" and (wanted := parse_qs(url.query).get("ifGenerationMatch")):
            name = json.loads(re.search(rb"\{.*\}", body)[0])["name"]
            found = self.storage.objects.get(bucket[1], {}).get(name, {})
            if [found.get("generation", "0")] != wanted:
                return 412
        return None


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


if __name__ == "__main__":
    logging.disable()
    handler = partial(_Handler, _Memory(use_memory_fs=True))
    _Server(("127.0.0.1", int(sys.argv[1])), handler).serve_forever()
