"""A request for each signature: guessed from its shapes, or tried on the loaded model."""

from pathlib import Path
from typing import Any

from export_pipeline import storage
from export_pipeline.inspection.contents import Contents
from export_pipeline.inspection.opening import opened
from export_pipeline.stages.handover import hand_over
from export_pipeline.transforms.passes.hosts import refuse_unrunnable
from export_pipeline.transforms.runtime.loaders import LoaderError
from export_pipeline.transforms.runtime.rest import curl_command
from export_pipeline.transforms.runtime.served import ServerSetup
from export_pipeline.transforms.samples.plain import plain_example, plain_request
from export_pipeline.transforms.savedmodel.callers import why_no_rest


def guessed_request(contents: Contents, name: str) -> dict[str, Any]:
    signature, model = contents.signatures[name], contents.saved_model
    if why := why_no_rest(signature):
        return {"curl": None, "why_no_curl": why}
    request = plain_request(signature["inputs"], plain_example(model, name) if model else None)
    return {"curl": curl_command(_model_name(contents), name, request), "why_no_curl": None}


def try_model(location: str) -> dict[str, Any]:
    """The hand-over of a SavedModel, or the `problem` that stops its load."""
    with opened(location) as contents:
        model = contents.saved_model
        assert model
        refuse_unrunnable(model, ())
        try:
            return hand_over(model, _model_name(contents), ServerSetup(True, soft_placement=True))
        except LoaderError as error:
            return {"problem": f"It does not load. {error}"}


def _model_name(contents: Contents) -> str:
    """The name that a server would know: that of the folder above the version."""
    is_url = storage.is_remote(contents.location)
    path = Path(contents.location) if is_url else contents.source.path.absolute()
    is_file = contents.source.path.is_file()
    return path.stem if is_file else path.parent.name if path.name.isdigit() else path.name
