"""Which columns of a file feed which inputs of a signature."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence

from export_pipeline.transforms.samples.specs import Feature, InputSpec, NamesMismatch
from export_pipeline.transforms.samples.table import Table, find_column, folded
from export_pipeline.transforms.text import listing, suggestion

# Names that NumPy, pandas, Keras or TensorFlow made up say nothing about what belongs where.
_MADE_UP_COLUMN = re.compile(r"|arr_0|0")
_MADE_UP_INPUT = re.compile(r"(inputs?|input_layer|keras_tensor|args|\w+_input|Placeholder)(_\d+)?")


def columns_for_inputs(
    table: Table, inputs: Mapping[str, InputSpec], label: str | None, slices: Sequence[str] = ()
) -> dict[str, str | list[str]]:
    """For each input, its column, or the columns that hold one of its elements each.

    A column of `slices` feeds an input only where the others are not enough.
    """
    spare = [column for column in table.columns if column != label]
    sliced = [find_column(name, spare) for name in slices]
    with contextlib.suppress(NamesMismatch):
        if any(sliced) and not any(_numbered(name, spare) for name in inputs):
            return _bound(table, inputs, label, [c for c in spare if c not in sliced])
    return _bound(table, inputs, label, spare)


def _bound(
    table: Table, inputs: Mapping[str, InputSpec], label: str | None, spare: list[str]
) -> dict[str, str | list[str]]:
    bound: dict[str, str | list[str]] = {}
    for name, spec in inputs.items():
        # A column with an input's exact name is never lent to another that is spelled alike.
        free = [column for column in table.columns if column == name or column not in inputs]
        if (column := find_column(name, free)) is not None:
            bound[name] = column
        elif numbered := _numbered(name, spare):
            bound[name] = numbered
        elif len(inputs) == 1 and len(spare) == 1 and _goes_without_a_name(name, spare[0]):
            bound[name] = spare[0]
        elif len(inputs) == 1 and len(spare) == _numbers_in_a_row(spec) and len(spare) > 1:
            bound[name] = spare
        elif len(inputs) == 1 and not label and 1 < len(spare) - 1 == _numbers_in_a_row(spec):
            problem = mismatch(table, "input", [name], [name])
            raise NamesMismatch(f"{problem} If the one column too many is a label, give `label`.")
    if lacking := [name for name in inputs if name not in bound]:
        raise mismatch(table, "input", lacking, list(inputs))
    return bound


def columns_for_features(table: Table, features: Mapping[str, Feature]) -> dict[str, str]:
    """For each feature of a tf.Example that the file has, its column."""
    found = {name: find_column(name, table.columns) for name in features}
    bound = {name: column for name, column in found.items() if column is not None}
    lacking = [name for name in features if name not in bound and features[name].required]
    if lacking or not bound:
        raise mismatch(table, "feature", lacking or list(features), list(features))
    return bound


def mismatch(table: Table, kind: str, lacking: list[str], wanted: list[str]) -> NamesMismatch:
    others = [column for column in table.columns if column and column not in wanted]
    hint = suggestion(lacking[0], others, "Name the columns as the model does.")
    has = (
        f"Its columns are {listing(table.columns, 30)}" if any(table.columns) else "It has no names"
    )
    return NamesMismatch(
        f"{table.path} has no column for the {kind}{'s' * (len(lacking) > 1)} {listing(lacking)}. "
        f"{has}. {hint}"
    )


def _goes_without_a_name(name: str, column: str) -> bool:
    return bool(_MADE_UP_COLUMN.fullmatch(column) or _MADE_UP_INPUT.fullmatch(name))


def _numbered(name: str, columns: Sequence[str]) -> list[str]:
    """Columns such as x0, x_1, x.2 or x[3] for the input x, in order, if they leave no gap."""
    pattern = re.compile(re.escape(folded(name)) + r"[_.\[]?(\d{1,9})\]?")
    found = sorted((int(m[1]), c) for c in columns if (m := pattern.fullmatch(folded(c))))
    numbers = [number for number, _ in found]
    whole = numbers in (list(range(len(found))), list(range(1, len(found) + 1)))
    return [column for _, column in found] if whole else []


def _numbers_in_a_row(spec: InputSpec) -> int | None:
    if spec.dtype.kind == "O" or not spec.shape:
        return None
    sizes = spec.shape[1:] or spec.shape
    return math.prod(size or 0 for size in sizes)
