"""Single requests that a model accepts and that hold no sample, to hand to other people."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

from export_pipeline.transforms.runtime.effects import has_loops
from export_pipeline.transforms.runtime.loaders import LoaderError, TimedOut
from export_pipeline.transforms.runtime.runner import LOOP_SECONDS
from export_pipeline.transforms.runtime.served import ServedModel
from export_pipeline.transforms.samples.generated.generate import generate
from export_pipeline.transforms.samples.generated.layouts import layouts
from export_pipeline.transforms.samples.generated.usage import InputUsages
from export_pipeline.transforms.savedmodel.endpoints import Arrays, Endpoint, endpoints


def made_up_requests(
    served: ServedModel, signature: str, like: Arrays | None = None
) -> Iterator[Arrays]:
    """Requests that the model answers: the smallest first, in the shapes of `like` if it can."""
    model = served.model
    if not (inputs := endpoints(model.signatures[signature].inputs)):
        yield {}
        return
    served.loaded.timeout = LOOP_SECONDS if has_loops(model) else None
    ask, usages = functools.partial(_outcome, served, signature), InputUsages(model)
    for shaped in _shapings(inputs, like):
        try:
            yield generate(usages, shaped, ask).plain()[0]
        except TimedOut:
            return
        except LoaderError:
            continue


def real_requests(served: ServedModel, signature: str, batch: Arrays) -> Iterator[Arrays]:
    """The first row of `batch`, where the signature may take one, and then all of it."""
    if _takes_rows(endpoints(served.model.signatures[signature].inputs)):
        with contextlib.suppress(IndexError):  # An input of any rank was given a scalar.
            yield {name: array[:1] for name, array in batch.items()}
    yield batch


def _shapings(inputs: dict[str, Endpoint], like: Arrays | None) -> Iterator[dict[str, Endpoint]]:
    """The inputs with ever fewer of their sizes fixed."""
    shaped = inputs
    if like and like.keys() == inputs.keys():
        shaped = {name: one._replace(shape=like[name].shape) for name, one in inputs.items()}
    if _takes_rows(inputs):
        yield {
            name: one._replace(shape=one.shape and (1, *one.shape[1:]))
            for name, one in shaped.items()
        }
    if shaped != inputs and not has_indices(inputs):
        yield shaped
    yield inputs


def _takes_rows(inputs: Mapping[str, Endpoint]) -> bool:
    is_open = all(one.shape is None or one.shape[:1] == (None,) for one in inputs.values())
    return is_open and not has_indices(inputs)


def has_indices(inputs: Mapping[str, Endpoint]) -> bool:
    """Whether some inputs are the parts of a sparse or ragged tensor, whose sizes go together."""
    likeliest = layouts(inputs)[0]
    return bool(likeliest.sparse or likeliest.ragged)


def _outcome(served: ServedModel, signature: str, inputs: Arrays) -> Arrays | LoaderError:
    try:
        return served.predict(signature, inputs)
    except LoaderError as error:
        return error
