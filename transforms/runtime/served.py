"""The C++ loader, behind the checks that TensorFlow Serving makes of each request."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from export_pipeline.transforms.runtime import logs
from export_pipeline.transforms.runtime.loaders import CppModel, LoaderError
from export_pipeline.transforms.runtime.runner import session_config
from export_pipeline.transforms.savedmodel.endpoints import Arrays
from export_pipeline.transforms.savedmodel.model import SavedModel

_DEFAULT_SIGNATURE = "serving_default"
# For Classify and Regress: the outputs that each reads, with their types.
_EXAMPLE_APIS: dict[str, dict[str, type]] = {
    "classify": {"classes": object, "scores": np.float32},
    "regress": {"outputs": np.float32},
}


@dataclass(frozen=True)
class ServerSetup:
    """The defaults are the stock server's."""

    xla: bool = False
    batching: bool = False
    soft_placement: bool = False


class ServedModel:
    """Each method raises `LoaderError` where the server would answer with an error."""

    def __init__(self, model: SavedModel, setup: ServerSetup) -> None:
        self.model, self._setup = model, setup
        self.loaded = CppModel(model.folder, session_config(setup.soft_placement), xla=setup.xla)

    def predict(self, signature: str, inputs: Arrays, outputs: list[str] | None = None) -> Arrays:
        """`outputs` is the request's `output_filter`."""
        declared = self._signature(signature)
        outputs = outputs or list(declared.outputs)
        if len(set(outputs)) < len(outputs) or set(outputs) - set(declared.outputs):
            raise LoaderError(f"{signature} gives {sorted(declared.outputs)}, not {outputs}.")
        for name, info in [*declared.inputs.items(), *((n, declared.outputs[n]) for n in outputs)]:
            if not info.name:
                raise LoaderError(f"The server cannot exchange the sparse or ragged {name!r}.")
        inputs = logs.arrays_in(declared.defaults) | inputs
        for name in inputs.keys() & declared.inputs.keys():
            given, wanted = (
                tf.as_dtype(inputs[name].dtype),
                tf.as_dtype(declared.inputs[name].dtype),
            )
            if given != wanted.base_dtype:
                raise LoaderError(f"{name!r} is {wanted.name}, and is given as {given.name}.")
        answer = self.loaded.run(signature, inputs, outputs)
        if self._setup.batching:
            _check_batch(inputs, answer)
        return answer

    def check_batching(self, signature: str, inputs: Arrays) -> None:
        """Whether a server with batching on would take this request, alone and with another."""
        _check_batch(inputs, self.predict(signature, inputs))
        shapes = (
            tf.TensorShape(i.tensor_shape) for i in self._signature(signature).inputs.values()
        )
        if all(shape.rank is None or shape[0] is None for shape in shapes):
            twice = {name: np.concatenate([array, array]) for name, array in inputs.items()}
            _check_batch(twice, self.predict(signature, twice))

    def replay(self, record: PredictionLog) -> list[str]:
        """Runs a warm-up record, and returns the signatures that it called."""
        if not (kind := record.WhichOneof("log_type")):
            return []
        request = getattr(record, kind).request
        match kind.removesuffix("_log"):
            case "predict":
                inputs = logs.arrays_in(request.inputs)
                self.predict(_named_by(request), inputs, list(request.output_filter))
                return [_named_by(request)]
            case "classify" | "regress" as api:
                tasks = [(_named_by(request), api)]
            case "multi_inference":
                tasks = [
                    (_named_by(task), task.method_name.removeprefix("tensorflow/serving/"))
                    for task in request.tasks
                ]
            case _:
                raise LoaderError(f"The server does not replay a {kind}.")
        if not tasks or len(dict(tasks)) < len(tasks):
            raise LoaderError("A multi-inference request needs tasks, one for each signature.")
        for signature, api in tasks:
            self._run_examples(signature, api, _examples(request.input))
        return list(dict(tasks))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.loaded.close()

    def _run_examples(self, signature: str, api: str, examples: list[bytes]) -> None:
        declared, read = self._signature(signature).outputs, _EXAMPLE_APIS.get(api, {})
        outputs = [name for name in read if name in declared]
        if not examples or not outputs or len(declared) > len(read):
            raise LoaderError(f"A {api} request needs examples, and outputs among {list(read)}.")
        answer = self.predict(signature, {"inputs": np.array(examples, object)}, outputs)
        first, rows = answer[outputs[0]].shape, len(examples)
        shapes = (
            [(rows, *first[1:2])] * (len(first) == 2) if api == "classify" else [(rows,), (rows, 1)]
        )
        for name, array in answer.items():
            if array.shape not in shapes or array.dtype != read[name]:
                raise LoaderError(f"{name!r} of {signature} has the wrong shape or type to {api}.")

    def _signature(self, name: str) -> Any:
        if name not in self.model.signatures:
            known = list(self.model.signatures)
            raise LoaderError(f"There is no signature {name!r}; the model has {known}.")
        return self.model.signatures[name]


def _check_batch(inputs: Arrays, outputs: Arrays) -> None:
    rows = {array.shape[:1] for array in (*inputs.values(), *outputs.values())}
    if not inputs or len(rows) > 1 or () in rows:
        raise LoaderError(
            "its inputs and outputs do not all have the batch as their first dimension"
        )


def _named_by(request: Any) -> str:
    return request.model_spec.signature_name or _DEFAULT_SIGNATURE


def _examples(given: Any) -> list[bytes]:
    with_context = given.example_list_with_context
    context = with_context.context.SerializeToString()
    examples = [*given.example_list.examples, *with_context.examples]
    return [context + example.SerializeToString() for example in examples]
