"""What a pass is given, and what it promises.

1. It edits protos in memory and writes no file. The same model and options give the same result.
2. The signatures keep their types, and answer as they did but for rounding. The gate checks that.
3. Its module says what it leaves alone. It raises `ExportError` only if the export cannot go on.
4. It may return a record of each change, for the manifest.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from export_pipeline.transforms.savedmodel.draft import Draft
from export_pipeline.transforms.savedmodel.model import SavedModel

Options = TypeVar("Options")
Changes = list[dict[str, Any]]


@dataclass
class PassInput(Generic[Options]):
    model: SavedModel
    options: Options
    source_precision: str = "float32"

    @functools.cached_property
    def draft(self) -> Draft:
        """`model`, cut down to what serving needs, with its weights.

        The first pass to ask makes it. So passes that change which weights are needed go earlier.
        """
        return Draft(self.model)


@dataclass(frozen=True)
class Pass(Generic[Options]):
    name: str
    run: Callable[[PassInput[Options]], Changes | None]
    when: Callable[[Options], bool] = lambda _: True


def run_passes(passes: Iterable[Pass[Options]], given: PassInput[Options]) -> dict[str, Changes]:
    """Runs those that the options ask for, in order. Returns their changes, by name."""
    changes: dict[str, Changes] = {}
    for each in (each for each in passes if each.when(given.options)):
        try:
            changes[each.name] = each.run(given) or []
        except Exception as error:
            error.add_note(f"In the pass {each.name!r}, after: {', '.join(changes) or 'none'}.")
            raise
    return changes
