"""The Beam pipeline: pieces of the input, through RunInference, to pieces of the output."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import apache_beam as beam
from apache_beam.ml.inference.base import ModelHandler, RunInference

from export_pipeline import storage
from export_pipeline.predict.answers import Answerer
from export_pipeline.predict.spool import Spool
from export_pipeline.transforms import temporary
from export_pipeline.transforms.runtime.loaders import CppModel
from export_pipeline.transforms.samples.table import Row

Piece = tuple[int, list[Row]]


class ServingHandler(ModelHandler):
    """Runs a SavedModel as TensorFlow Serving would. An example is one numbered piece of rows."""

    def __init__(self, model: str, answerer: Answerer, spool: Spool) -> None:
        super().__init__()
        self._model, self._answerer, self._spool = model, answerer, spool

    def load_model(self) -> CppModel:
        # The folder lives as long as the model, which may read an asset on any request.
        temporary.use_plain_name()
        scratch = tempfile.TemporaryDirectory(prefix="export-pipeline-model-")
        model = CppModel(storage.fetch(self._model, Path(scratch.name)))
        vars(model)["scratch"] = scratch
        return model

    def run_inference(
        self, batch: Sequence[Piece], model: CppModel, inference_args: Any = None
    ) -> list[int]:
        """Writes the answers as they come: those of a whole piece may not fit in memory."""
        for number, rows in batch:
            self._spool.put_answers(number, self._answerer.answer(model, rows))
        return [number for number, _ in batch]

    def batch_elements_kwargs(self) -> dict[str, int]:
        return {"min_batch_size": 1, "max_batch_size": 1}

    def get_num_bytes(self, batch: Sequence[Piece]) -> int:
        return 0  # Beam's default pickles the batch to measure it.


def add_inference(
    pipeline: beam.Pipeline, spool: Spool, runs: Sequence[range], handler: ServingHandler
) -> None:
    """Each of `runs` is pieces that one worker answers in order."""
    _ = (
        pipeline
        | "ListPieces" >> beam.Create([(run.start, run.stop) for run in runs])
        | "Read" >> beam.FlatMap(_read, spool)
        | "Predict" >> RunInference(handler)
    )


def _read(run: Iterable[int], spool: Spool) -> Iterator[Any]:
    return ((number, spool.rows(number)) for number in range(*run))
