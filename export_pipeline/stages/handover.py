"""What the people who serve a model ask first: its memory, a request, the answer and its time.

Memory is the growth of this process, so it must not have held a model before.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil

from export_pipeline.transforms.runtime import effects, rest, warmup
from export_pipeline.transforms.runtime.loaders import LoaderError, TimedOut
from export_pipeline.transforms.runtime.runner import LOOP_SECONDS
from export_pipeline.transforms.runtime.served import ServedModel, ServerSetup
from export_pipeline.transforms.runtime.timing import THOROUGH, Timing, repeat
from export_pipeline.transforms.samples.made_up import has_indices, made_up_requests
from export_pipeline.transforms.samples.plain import plain_example, plain_request
from export_pipeline.transforms.savedmodel.callers import why_no_rest
from export_pipeline.transforms.savedmodel.endpoints import Arrays, endpoints
from export_pipeline.transforms.savedmodel.interface import interface_of
from export_pipeline.transforms.savedmodel.model import SavedModel

_LONGEST_COMMAND = 100_000  # Linux takes 128 KiB in one argument.
_MOST_VALUES = 1 << 24


def hand_over(model: SavedModel, name: str, setup: ServerSetup) -> dict[str, Any]:
    """`name` is the model's on the server. Raises `LoaderError` if the server would not load it."""
    before = _resident_bytes()
    with _started(model, setup) as served:
        memory = _resident_bytes() - before
        requests = {signature: _request(served, name, signature) for signature in model.signatures}
        if not effects.changes_state(model):
            found = {key: _exchange(served, name, key, one) for key, one in requests.items()}
            return {"memory_bytes": memory, "signatures": found}
    found = {}
    for signature, request in requests.items():  # The answer to expect is that of a new server.
        with _started(model, setup) as served:
            found[signature] = _exchange(served, name, signature, request)
    return {"memory_bytes": memory, "signatures": found}


@contextlib.contextmanager
def _started(model: SavedModel, setup: ServerSetup) -> Iterator[ServedModel]:
    with ServedModel(model, setup) as served:
        served.loaded.timeout = LOOP_SECONDS if effects.has_loops(model) else None
        try:
            warmup.replay_warmup(served)
        except LoaderError as error:
            raise LoaderError(f"Its warm-up requests stop the load: {error}") from None
        yield served


def _resident_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)  # TensorFlow's own code is paged in too.


def _request(served: ServedModel, name: str, signature: str) -> Arrays | str:
    """One that the model accepts, if possible with a finite answer; or why there is none."""
    if why := why_no_rest(interface_of(served.model)[signature]):
        return why
    accepted, problems = [], []
    for request in _candidates(served, signature):
        try:
            answer = served.predict(signature, request)
        except LoaderError as error:
            problems.append(str(error))
            if isinstance(error, TimedOut) and len(problems) > 1:
                break
            continue
        if len(rest.curl_command(name, signature, request)) > _LONGEST_COMMAND:
            problems.insert(0, "those that it takes are too long to paste")
        elif all(np.isfinite(one).all() for one in answer.values() if one.dtype.kind == "f"):
            return request
        else:
            accepted.append(request)
    return next(iter(accepted), f"No made-up request works: {[*problems, 'they are too large'][0]}")


def _candidates(served: ServedModel, signature: str) -> Iterator[Arrays]:
    """The plainest first. Of the warm-up requests, which may be samples, only the shapes count."""
    model = served.model
    inputs = interface_of(model)[signature]["inputs"]

    def plain(like: Arrays | None) -> Iterator[Arrays]:
        for number in () if has_indices(endpoints(model.signatures[signature].inputs)) else (1, 0):
            request = plain_request(inputs, plain_example(model, signature, number), number, like)
            if sum(array.size for array in request.values()) <= _MOST_VALUES:
                yield request

    warm = warmup.read_warmup(model.folder).get(signature)
    like = warm if warm and warm.keys() == inputs.keys() else None
    yield from plain(like)
    for request in made_up_requests(served, signature, like):
        yield from plain(request)
        ones = plain_request(inputs, like=request)
        yield request | {name: one for name, one in ones.items() if one.dtype.kind == "f"}
        yield request


def _exchange(
    served: ServedModel, name: str, signature: str, request: Arrays | str
) -> dict[str, Any]:
    if isinstance(request, str):
        return {"curl": None, "why_no_curl": request}
    model = served.model
    ask = functools.partial(served.predict, signature, request)
    found: dict[str, Any] = {"curl": rest.curl_command(name, signature, request)}
    found["why_no_curl"] = None
    # A signature with state may take its request only a few times, or only after another.
    with contextlib.suppress(LoaderError):
        found["answer"] = rest.answer_text(ask())
        found["varies"] = effects.changes_state(model, signature) or bool(
            effects.random_outputs(model, signature)
        )
        timing = Timing.of(repeat(ask, THOROUGH))
        found["latency"] = {"ms": timing.ms, "range": [timing.low_ms, timing.high_ms]}
    return found
