"""A file that names a classifier's classes, in the order of its scores."""

import json
import re
from pathlib import Path

from export_pipeline.transforms.checkpoint.lfs import refuse_lfs_pointer
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.decoding import read_text

_MOST_CHARACTERS = 16 << 20
_NUMBERED = re.compile(r"(\d{1,9})\s*[\s:,;]\s*(.+)")


def read_class_names(file: str | Path) -> list[str]:
    """A name on each line, alone or after its number from 0; or JSON."""
    text = read_text(file, _MOST_CHARACTERS).removesuffix("\x1a").rstrip()
    refuse_lfs_pointer(Path(file))
    names = _from_json(file, text) if Path(file).suffix.lower() == ".json" else _from_lines(text)
    if "" in names:
        raise ExportError(
            f"{file} has no name for class {names.index('')}. Name every class, in the order "
            "of the model's scores."
        )
    return names


def _from_lines(text: str) -> list[str]:
    lines = [line.strip().removeprefix("\ufeff") for line in text.split("\n")]
    numbered = {int(match[1]): match[2] for match in map(_NUMBERED.fullmatch, lines) if match}
    is_numbered = sorted(numbered) == list(range(len(lines)))
    return [numbered[number] for number in range(len(lines))] if is_numbered else lines


def _from_json(file: str | Path, text: str) -> list[str]:
    try:
        names = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ExportError(f"{file} is not JSON ({error}). Save it again.") from error
    if isinstance(names, dict):
        # Keras's class_indices has the names first, and its ImageNet file an id before each name.
        has_names_first = "0" not in names or isinstance(names["0"], int)
        by_number = {str(n): name for name, n in names.items()} if has_names_first else names
        names = [by_number.get(str(number), "") for number in range(len(names))]
        names = [name[-1] if name and isinstance(name, list) else name for name in names]
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise ExportError(
            f"{file} holds no class names. In JSON, write a list of names, or a map between names "
            "and the numbers from 0."
        )
    return [name.strip() for name in names]
