"""Image files as rows, with their folders as labels."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.class_names import read_class_names
from export_pipeline.transforms.samples.files import SampleFiles
from export_pipeline.transforms.samples.table import (
    MAX_ROW_BYTES,
    Row,
    Table,
    find_column,
    first_bytes,
    open_bytes,
)
from export_pipeline.transforms.text import listing, suggestion

IMAGE, FOLDER, FILE = "image", "folder", "file"
_SUFFIXES = (".jpg", ".jpeg", ".png", ".gif", ".bmp")
_START = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|BM....\0\0\0\0", re.DOTALL)


def are_images(files: Sequence[Path]) -> bool:
    if any(file.suffix.lower() in _SUFFIXES for file in files):
        return True
    return bool(_START.match(first_bytes(files[0], packed=False)))


class ImageTable(Table):
    """An image's `folder` is the outermost one that not all of them share."""

    unit = "image"
    columns = (IMAGE, FOLDER, FILE)
    location: SampleFiles

    def __init__(self, location: SampleFiles) -> None:
        super().__init__(location)
        self.files = location.files
        shared = Path(os.path.commonpath([file.absolute().parent for file in self.files]))
        self._root = self.path.absolute() if self.path.is_dir() else shared
        paths = (file.absolute().relative_to(shared) for file in self.files)
        folders = [path.parts[0] if path.parts[1:] else None for path in paths]
        self.folders = folders if any(folders) else [shared.name] * len(folders)

    @cached_property
    def classes(self) -> dict[str, int]:
        """Each folder's number: its place in `class_names`, its own name, or its sorted place."""
        folders = sorted(set(filter(None, self.folders)))
        file = self.location.class_names
        names = read_class_names(file) if file else []
        listed = {folder: find_column(folder, names) for folder in folders}
        if all(listed.values()):
            return {folder: names.index(str(name)) for folder, name in listed.items()}
        if all(folder.isdecimal() for folder in folders):
            return {folder: int(folder) for folder in folders}
        if names:
            stray = next(folder for folder in folders if not listed[folder])
            hint = suggestion(stray, names, "Name each folder as its class, or by its number.")
            raise ExportError(f"The folder {stray!r} of {self.path} is not in {file}. {hint}")
        return {folder: number for number, folder in enumerate(folders)}

    def check_classes(self, scores: Collection[int]) -> None:
        """A class without a folder shifts those sorted after it. `scores` are outputs' widths."""
        is_by_place = not self.location.class_names and not all(map(str.isdecimal, self.classes))
        if is_by_place and min(scores, default=0) > len(self.classes):
            raise ExportError(
                f"The model gives {min(scores)} scores, and {self.path} has images only in "
                f"{listing(self.classes)}, so the folders' order cannot number the classes. "
                "Give `class_names`, name each folder by its class's number, or remove `label`."
            )

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        for index, file in enumerate(self.files):
            name = file.absolute().relative_to(self._root).as_posix()
            values: dict[str, object] = {FILE: name, FOLDER: self.folders[index]}
            problem = None
            if IMAGE in columns:
                with open_bytes(file, packed=False) as stream:
                    values[IMAGE] = content = stream.read(min(file.stat().st_size, MAX_ROW_BYTES))
                    if not _START.match(content):
                        problem = "it is no JPEG, PNG, GIF or BMP image. Move or convert it"
                    elif stream.read(1):
                        problem = f"it is over the limit of {MAX_ROW_BYTES >> 20} MiB"
            yield Row(index + 1, values, problem)

    def place(self, line: int) -> str:
        return str(self.files[line - 1])
