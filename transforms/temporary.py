"""Makes any temporary folder fit for TensorFlow, Beam and sockets."""

import atexit
import contextlib
import os
import re
import tempfile
import threading
import uuid
from pathlib import Path

_PLAIN = re.compile(r"[\w./+-]{1,64}", re.ASCII)
_PLACES_FOR_LINKS = ("/tmp", "/var/tmp", "/dev/shm")
_lock = threading.Lock()
_links: dict[int, list[Path]] = {}


def use_plain_name() -> None:
    """Has this process and its children reach the temporary folder by a short, plain name.

    TensorFlow and Beam take a path for a pattern, and that of a socket has about 100 bytes. So any
    other name is replaced with a link, and the files still go where the user wants them.
    """
    with _lock:
        if _PLAIN.fullmatch(folder := tempfile.gettempdir()):
            if not os.environ.get("TMPDIR", "/").startswith("/"):
                os.environ["TMPDIR"] = folder  # Users' code may change the working directory.
            return
        for place in _PLACES_FOR_LINKS:
            with contextlib.suppress(OSError):
                (link := Path(place, f"export-pipeline-{uuid.uuid4().hex[:12]}")).symlink_to(folder)
                _links.setdefault(os.getpid(), []).append(link)  # A fork must leave it alone.
                tempfile.tempdir = os.environ["TMPDIR"] = str(link)
                return


@atexit.register
def remove_links() -> None:
    for link in _links.pop(os.getpid(), ()):
        with contextlib.suppress(OSError):
            if tempfile.tempdir == str(link):
                tempfile.tempdir = os.environ["TMPDIR"] = str(link.readlink())
            link.unlink()
