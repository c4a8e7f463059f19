"""Batch inference as its caller sees it. The output appears whole, or not at all."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from export_pipeline import storage
from export_pipeline.config import paths
from export_pipeline.isolation import run_in_child
from export_pipeline.predict import formats
from export_pipeline.runners import SHARED_DISK, Runner
from export_pipeline.transforms.errors import ExportError, UsageError
from export_pipeline.versions.scratch import private_folder, scratch_area, sweep


@dataclass(frozen=True)
class PredictRequest:
    model: str
    input: str
    output: str
    signature: str | None = None
    batch_size: int = 256
    beam_options: Sequence[str] = ()
    label: str | None = None
    encoding: str | None = None
    force: bool = False
    keep: Sequence[str] = ()


@dataclass
class PredictResult:
    signature: str
    unit: str
    """What the input's format calls the thing that `line` counts."""
    warning: str | None
    rows: int = 0
    rejected: int = 0
    errors: list[dict[str, Any]] = field(default_factory=list)
    """The first rejected rows, each with its `line` and `error`; of several files, its `place`."""


def predict_file(request: PredictRequest) -> PredictResult:
    """Answers every row of the input, and replaces the output with one row for each."""
    _check(request)
    with _workspace(request.output) as (scratch, staging):
        outcome = run_in_child("export_pipeline.predict.job:run", request, scratch, staging)
        if storage.is_remote(request.output):
            storage.upload(scratch / "output", request.output)
        else:
            (scratch / "output").replace(Path(request.output).resolve())
    return outcome


def _check(request: PredictRequest) -> None:
    formats.check_name(request.output)
    runner = Runner(request.beam_options)
    if runner.template:
        raise UsageError("`predict` joins the workers' answers itself, so it cannot be a template.")
    if request.batch_size < 1:
        raise UsageError("--batch_size must be 1 or more.")
    for location in (request.model, request.input):
        if not (storage.is_remote(location) or paths.exists(location) or storage.glob(location)):
            raise UsageError(f"{location} does not exist. Check the path.")
    if storage.is_remote(request.output):
        is_input = request.input == request.output
    else:
        output = Path(request.output)
        if not runner.shared_disk:
            raise UsageError(
                f"{runner.name}'s workers cannot reach {output}. Write to a bucket, or add "
                f"{SHARED_DISK} after -- if they share this disk."
            )
        if output.exists() and not output.is_file():
            raise UsageError(f"{output} is not a file. Name the file to write.")
        inputs = [] if storage.is_remote(request.input) else storage.files_at(request.input)
        is_input = any(output.resolve() == file.resolve() for file in inputs)
    if is_input:
        raise UsageError(f"{request.output} is the input. Name another file for the answers.")


@contextlib.contextmanager
def _workspace(output: str) -> Iterator[tuple[Path, str]]:
    """A local folder, and one that workers reach. Both lie beside the output if they can."""
    if storage.is_remote(output):
        sweep(home := output.rpartition("/")[0])
        with scratch_area(home) as staging, private_folder() as scratch:
            yield scratch, staging
        return
    try:
        with private_folder(str(Path(output).resolve().parent)) as scratch:
            yield scratch, str(scratch)
    except OSError as error:
        raise ExportError(f"{output} cannot be written: {error.strerror}.") from error
