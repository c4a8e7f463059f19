"""One JSON object for each row."""

from typing import BinaryIO

from export_pipeline.predict.formats.sheet import Sheet
from export_pipeline.transforms.samples.writing import as_json


def write(sheet: Sheet, stream: BinaryIO) -> None:
    stream.writelines(f"{as_json(row)}\n".encode() for row in sheet.rows(beside_outputs=False))
