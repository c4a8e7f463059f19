"""Tells the answers of an earlier `predict`, which may be replaced, from any other file."""

import re
from collections.abc import Collection
from pathlib import Path

from export_pipeline.transforms.samples.formats import open_table
from export_pipeline.transforms.samples.json_rows import JsonLinesTable

_REJECTION = frozenset({"error", "line"})


def holds_answers(
    file: Path, *, inputs: Collection[str], outputs: Collection[str], kept: Collection[str] = ()
) -> bool:
    """Whether its columns are these outputs, with nothing but what `predict` puts beside them."""
    with file.open("rb") as stream:
        is_json = stream.read(2) == b'{"'  # Answers are JSON under any suffix that is no other's.
    table = JsonLinesTable(file, None) if is_json else open_table(file, [*outputs])
    columns = set(table.columns) - set(kept)
    if inputs and columns >= set(inputs):  # It could as well be rows to answer.
        return False
    rejection = {name for name in columns - set(outputs) if name.lstrip("_") in _REJECTION}
    answers = {n if n in outputs else re.sub(r"_\d+$", "", n) for n in columns - rejection}
    return answers == set(outputs) or (not answers and len(rejection) == len(_REJECTION))
