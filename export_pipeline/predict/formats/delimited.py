"""CSV and TSV. An output of one shape has a column for each element; others are cells of JSON."""

import codecs
import csv
import math
import re
from typing import Any, BinaryIO

import numpy as np

from export_pipeline.predict.formats.sheet import Sheet
from export_pipeline.transforms.samples.writing import as_text

_FORMULA = re.compile(r"[\t\r]|\s*[-+=@＝＋－＠]")
_HARMLESS = re.compile(r" *[-+][\d.,]*([eE][-+]?\d+)?%? *|-inf")


def write(sheet: Sheet, stream: BinaryIO, delimiter: str = ",") -> None:
    columns, spread = _columns(sheet)
    writer = csv.writer(codecs.getwriter("utf-8")(stream, "replace"), delimiter=delimiter)
    writer.writerow(_cell(name) for names in columns.values() for name in names)
    for row in sheet.rows():
        cells: list[str] = []
        for name, names in columns.items():
            if name not in row:
                cells += [""] * len(names)
            elif name in spread:
                cells += map(_cell, np.asarray(row[name], spread[name]).flat)
            else:
                cells.append(_cell(row[name]))
        writer.writerow(cells)


def write_tabs(sheet: Sheet, stream: BinaryIO) -> None:
    write(sheet, stream, "\t")


def _columns(sheet: Sheet) -> tuple[dict[str, list[str]], dict[str, np.dtype[Any]]]:
    """The header's names for each value of a row, and the dtypes of those that are spread out."""
    forms: dict[str, set[Any]] = {name: set() for name in sheet.outputs}
    has_rejections = False
    for answers in sheet.read():
        has_rejections |= answers.error is not None
        for name, output in answers.outputs.items():
            if len(forms[name]) < 2:
                forms[name].add((output.shape[1:], output.dtype))
    names = [*sheet.kept, *sheet.outputs, *sheet.rejection_columns() * has_rejections]
    columns, spread = {name: [name] for name in names}, {}
    for name, (shape, dtype) in ((n, f.pop()) for n, f in forms.items() if len(f) == 1):
        size = math.prod(shape)
        numbered = [f"{name}_{index}" for index in range(size)] if size > 1 else []
        if size and columns.keys().isdisjoint(numbered):
            columns[name], spread[name] = numbered or [name], dtype
    return columns, spread


def _cell(value: Any) -> str:
    if isinstance(value, int | float | np.number):
        return str(value).replace("nan", "")
    text = "" if value is None else as_text(value)
    # A spreadsheet would run it. After an apostrophe it shows it.
    return f"'{text}" if _FORMULA.match(text) and not _HARMLESS.fullmatch(text) else text
