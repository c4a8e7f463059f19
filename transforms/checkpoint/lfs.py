"""Recognising a file that Git LFS never fetched."""

from pathlib import Path

from export_pipeline.transforms.errors import ExportError

_START = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_START)) == _START:
            raise ExportError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")
