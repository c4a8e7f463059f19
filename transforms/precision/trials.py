"""What the searches of `auto` and `mixed_int8` share: asking the source, and trying a plan."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from export_pipeline.transforms.precision.apply import apply_plan
from export_pipeline.transforms.precision.plan import Plan
from export_pipeline.transforms.precision.port import Port
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.runner import (
    LOADER_NAMES,
    ModelRunner,
    Outcome,
    first_error,
)
from export_pipeline.transforms.savedmodel.endpoints import endpoints


def ask(source: ModelRunner, calls: Sequence[Call]) -> Sequence[Outcome]:
    """From the first loader that answers every call: some sources run only in Python's."""
    for loader in LOADER_NAMES:
        answers = source.answer(calls, loader)
        source.unload()
        if not first_error(answers):
            break
    return answers


@contextlib.contextmanager
def tried(port: Port, plan: Plan, scratch: Path) -> Iterator[ModelRunner]:
    """The result of a plan, which lies in `scratch` meanwhile."""
    apply_plan(port.prepare()[0].draft, plan, scratch)
    try:
        with ModelRunner.result(scratch, port.device is not None) as result:
            yield result
    finally:
        shutil.rmtree(scratch)


def is_by_row(call: Call, source: ModelRunner) -> bool:
    """Whether any of its rows make a call too."""
    inputs = endpoints(source.model.signatures[source.signatures[call.signature]].inputs)
    return (
        call.rows > 1
        and not call.padding
        and all(array.shape[:1] == (call.rows,) for array in call.inputs.values())
        and not any(endpoint.shape and endpoint.shape[0] for endpoint in inputs.values())
    )
