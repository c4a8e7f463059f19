"""What the result asks of its server and its clients."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from export_pipeline.config.settings import Settings
from export_pipeline.stages.work import Notes, RefusedWithNotes, Work
from export_pipeline.transforms.passes.convolutions import unportable_nodes
from export_pipeline.transforms.passes.hosts import gpu_needs
from export_pipeline.transforms.passes.xla import compiled_functions, ops_for_xla, xla_advice
from export_pipeline.transforms.runtime.loaders import LoaderError
from export_pipeline.transforms.runtime.served import ServedModel, ServerSetup
from export_pipeline.transforms.samples.made_up import made_up_requests
from export_pipeline.transforms.savedmodel.callers import why_no_batching, why_no_rest
from export_pipeline.transforms.savedmodel.interface import interface_of
from export_pipeline.transforms.savedmodel.model import SavedModel


def server_setup(settings: Settings) -> ServerSetup:
    return ServerSetup(settings.server.xla, settings.server.batching, bool(settings.device))


def changes_kernels(work: Work) -> bool:
    """Whether the gate runs a part of the source under XLA, which rounds in its own way."""
    assert work.reference
    source = SavedModel(work.reference)
    return bool(compiled_functions(source.program, source.reach()) or any(unportable_nodes(source)))


def check_serving(work: Work) -> Work:
    """Warns of each signature that needs a flag, a GPU or gRPC, or that `server` cannot batch."""
    assert work.result
    settings, model = work.settings, SavedModel(work.result)
    warnings = gpu_needs(model, model.signatures)
    if not settings.server.xla:
        warnings += [
            f"{xla_advice(*need)} Then set `server: {{xla: true}}`."
            for need in ops_for_xla(model).items()
        ]
    for name, signature in interface_of(model).items():
        if why := why_no_rest(signature):
            warnings.append(f"Signature {name!r}: {why}")
    unbatched = dict(_unbatched(model, settings)) if settings.server.batching else {}
    sentences = [
        f"A server with batching on rejects requests to {name!r}: {why}."
        for name, why in unbatched.items()
    ]
    if "serving_default" in unbatched or len(unbatched) == len(model.signatures):
        way = "Give each input and output a batch dimension, or serve it without batching."
        raise RefusedWithNotes(" ".join([*sentences, way]), Notes(gate=work.notes["gate"]))
    return work.with_notes(*warnings, *sentences)


def _unbatched(model: SavedModel, settings: Settings) -> Iterator[tuple[str, str]]:
    reasons = {name: why_no_batching(one) for name, one in interface_of(model).items()}
    yield from ((name, why) for name, why in reasons.items() if why)
    if settings.verify == "none":
        return
    with ServedModel(model, replace(server_setup(settings), xla=True, batching=False)) as served:
        for name in (name for name, why in reasons.items() if not why):
            try:
                for request in itertools.islice(made_up_requests(served, name), 1):
                    served.check_batching(name, request)
            except LoaderError as error:
                yield name, str(error)
