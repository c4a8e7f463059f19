"""Starts and stops this process's fork server."""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence

from export_pipeline.isolation import debugging, keras_choice
from export_pipeline.isolation.command import python_command
from export_pipeline.transforms.errors import ExportError

# On macOS, a fork without exec crashes in proxy look-ups and in Objective-C's initialisers.
_MUST_EXEC = sys.platform == "darwin"


class ForkServer:
    """The handle of a server. It is a subprocess, as Dask's workers may not use multiprocessing."""

    def __init__(self, preload: Sequence[str]) -> None:
        self._control, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._owner = os.getpid()
        entry = "serve_by_exec" if _MUST_EXEC else "serve"
        quiet = {} if debugging.enabled() else {"TF_CPP_MIN_LOG_LEVEL": "2"}
        with theirs:
            self._process = subprocess.Popen(
                python_command(entry, [theirs.fileno()], preload),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=quiet | dict(os.environ) | {keras_choice.VARIABLE: "0"},  # Each child chooses.
                start_new_session=True,  # Ctrl-C reaches the caller, which stops us in order.
            )

    def usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def wait_until_ready(self) -> None:
        """Returns once the server has done its imports, or has gone."""
        with contextlib.suppress(OSError):
            self._control.recv(1, socket.MSG_PEEK)

    def fork(self, descriptors: Sequence[int]) -> None:
        socket.send_fds(self._control, [b"F"], descriptors)

    def failure(self) -> ExportError:
        """Why a server that has gone did so."""
        code = self._process.wait()
        end = os.fstat(self._log.fileno()).st_size
        said = os.pread(self._log.fileno(), 2000, max(0, end - 2000)).decode(errors="replace")
        return ExportError(
            f"The process that holds TensorFlow ended with code {code}. "
            f"Check that `{sys.executable} -c 'import tensorflow'` works.\n{said}".strip()
        )

    def stop(self) -> None:
        if self.usable():
            self._process.terminate()
            self._process.wait()
        self._control.close()


_lock = threading.RLock()
_server: ForkServer | None = None


def prepare_children(*preload: str) -> ForkServer:
    """Starts the fork server, unless it runs already, and returns without waiting for it.

    It imports TensorFlow and then `preload`. These modules must run no op when imported, and must
    not import tf.Transform, which switches a process to Keras 2.
    """
    global _server
    with _lock:
        if _server is None or not _server.usable():
            _server = ForkServer(["tensorflow", *preload])
        return _server


@atexit.register
def stop_children() -> None:
    """Ends the fork server and all its children. A later call starts a new one."""
    global _server
    with _lock:
        if _server:
            _server.stop()
        _server = None
