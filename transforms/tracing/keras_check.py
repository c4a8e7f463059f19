"""Holds a traced Keras model to its own `predict`, which is traced for the very shapes it gets.

With open sizes, or with a dtype that we guessed, the same layers can compute something else.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.errors import Refused, brief
from export_pipeline.transforms.gate.compare import compare
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.loaders import LoaderError, dense_arrays
from export_pipeline.transforms.runtime.runner import Outcome
from export_pipeline.transforms.savedmodel.endpoints import Arrays
from export_pipeline.transforms.shapes import shape_text
from export_pipeline.transforms.tracing.endpoints import TracedSignature

_LONGEST_DOUBLED = 64


class Request(NamedTuple):
    """The same values, as the model's owner would give them and as the signature takes them."""

    own: Arrays
    served: Arrays


@dataclass(frozen=True)
class KerasCheck:
    name: str
    signature: TracedSignature
    limits: Limits
    random_outputs: set[str]
    undoing: Callable[[], contextlib.AbstractContextManager[None]]
    """Puts the model's state back after a call, so that both sides start from the same."""

    def hold_to_predict(self, accepted: Arrays) -> None:
        """Tries `accepted` at several batch sizes and lengths."""
        requests = [Request(inputs, inputs) for inputs in self.resized(accepted)]
        if failure := self.disagreement(requests):
            shapes = ", ".join(shape_text(next(iter(r.own.values())).shape) for r in requests)
            raise Refused(
                f"The gate refused the traced model: it does not answer as Keras's `predict` does "
                f"(tried at {shapes}). {failure}\nDoes a layer use `x.shape` for a size that is "
                "open, or draw numbers in Python? Use TensorFlow ops there, such as `tf.shape(x)`, "
                "or give keras.Input fixed sizes."
            )

    def resized(self, accepted: Arrays) -> list[Arrays]:
        """A few rows each, by shape. The parts of a sparse or ragged input cannot be cut."""
        assert self.signature.keras
        specs = tf.nest.flatten(self.signature.keras.specs)
        if not all(isinstance(spec, tf.TensorSpec) and spec.shape.rank for spec in specs):
            return [accepted]
        found = {}
        for rows, length in ((1, int), (7, int), (2, _shorter), (3, _longer)):
            inputs = dict(accepted)
            for name, spec in self.signature.inputs.items():
                for axis, size in enumerate(accepted[name].shape):
                    if spec.shape[axis] is None and size:
                        places = np.arange(length(size) if axis else rows)
                        inputs[name] = inputs[name].take(places, axis, mode="wrap")
            found[tuple(array.shape for array in inputs.values())] = inputs
        return list(found.values())

    def disagreement(self, requests: Sequence[Request]) -> str | None:
        """How the trace differs on the requests that Keras answers, if it does."""
        traced = [self._ask(self.signature, request.served) for request in requests]
        # An eager call costs no tracing, and settles most models. Only `predict` can condemn one.
        eager = self._predictions(requests, eagerly=True)
        needs_graph = all(isinstance(answer, LoaderError) for answer in eager)
        if not needs_graph and not self._judge(requests, eager, traced):
            return None
        return self._judge(requests, self._predictions(requests, eagerly=False), traced)

    def _predictions(self, requests: Sequence[Request], eagerly: bool) -> list[Outcome]:
        def predict(inputs: dict[str, Any]) -> dict[str, Any]:
            assert self.signature.keras
            flat = [inputs[name] for name in self.signature.inputs]
            outputs = self.signature.keras.predict(flat, eagerly)
            return dict(zip(self.signature.outputs, outputs, strict=True))

        return [self._ask(predict, request.own) for request in requests]

    def _ask(self, function: Callable[[dict[str, Any]], Any], inputs: Arrays) -> Outcome:
        with self.undoing():
            try:
                answer = dense_arrays(function(inputs))
            except Exception as error:  # It is the user's code.
                return LoaderError(brief(error))
        return {name: answer[name] for name in answer.keys() - self.random_outputs}

    def _judge(
        self, requests: Sequence[Request], predicted: list[Outcome], traced: list[Outcome]
    ) -> str | None:
        calls, before, after = [], [], []
        for request, wanted, got in zip(requests, predicted, traced, strict=True):
            if isinstance(wanted, LoaderError):
                continue
            if isinstance(got, LoaderError):
                return f"It fails with: {got}"
            # Other types of input give other types of output, which is no fault in itself.
            before.append({k: _as_floats_of(got[k], value) for k, value in wanted.items()})
            after.append(got)
            calls.append(Call(self.name, request.served))
        failures = compare(calls, before, after, self.limits).failures if calls else []
        return failures[0] if failures else None


def _shorter(size: int) -> int:
    return (size + 1) // 2


def _longer(size: int) -> int:
    return 2 * size + 1 if size <= _LONGEST_DOUBLED else size + 1


def _as_floats_of(model: Any, values: Any) -> Any:
    is_convertible = model.dtype.kind == "f" and values.dtype.kind in "iuf"
    return values.astype(model.dtype) if is_convertible else values
