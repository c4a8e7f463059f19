"""The limits on a packed model, and the wording for one that is damaged."""

import contextlib
import errno
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from export_pipeline.transforms.errors import ExportError

MAX_ENTRIES = 100_000
MAX_EXPANSION = 200
"""How many times its own size a file may expand to. Real weights expand less than twice."""
FREE_BYTES = 64 * 2**20
"""What any file may expand to."""

_DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
    *(OSError, EOFError, RuntimeError, ValueError, KeyError),
)


def check_expansion(path: Path, expanded: int, size: int, entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise ExportError(f"{path} has {entries:,} entries; the limit is {MAX_ENTRIES:,}.")
    if expanded > max(FREE_BYTES, MAX_EXPANSION * size):
        raise ExportError(
            f"{path} would expand from {size:,} to {expanded:,} bytes; the limit is "
            f"{MAX_EXPANSION} times its size. If it is a real model, save it without compression."
        )


@contextlib.contextmanager
def as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise ExportError(f"There is no room to unpack {path}. Free some space.") from error
        raise ExportError(f"{path} is damaged or cut short ({error}). Copy it again.") from error
