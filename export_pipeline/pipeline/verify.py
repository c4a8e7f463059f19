"""The gate alone, between a source and a result that exists already."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from export_pipeline.config.fields import Location
from export_pipeline.config.loading import settings_from
from export_pipeline.config.settings import Images, Settings
from export_pipeline.isolation import prepare_children, run_in_child
from export_pipeline.plan.inputs import Inputs
from export_pipeline.stages.work import CLASS_NAMES_FILE, Work, manifest_in
from export_pipeline.transforms.addresses import ServerAddress
from export_pipeline.transforms.sources.detect import detect

_TRACE = "export_pipeline.stages.trace"
_IMAGES = "export_pipeline.stages.images"
_VERIFY = "export_pipeline.stages.verify"


def verify_models(source: str, result: str, keys: dict[str, Any]) -> Work:
    """Returns the gate's notes and warnings, or raises `Refused`. `keys` are those of an export."""
    settings = _settings(source, keys)
    if address := ServerAddress.parse(result):
        return _verify_server(settings, address)
    checked = _settings(result, {"trust_lambda_layers": settings.trust_lambda_layers})
    prepare_children(_TRACE, _VERIFY)
    with tempfile.TemporaryDirectory(prefix="export-pipeline-") as name:
        scratch = Path(name)
        checked, settings = _fetched(checked, scratch), _fetched(settings, scratch)
        folder = _on_disk(checked) or _traced(checked, scratch).traced
        recorded = _recorded(folder)
        # An earlier version of the same export has had its renamings made already.
        earlier = _recorded(_on_disk(settings))
        for key in ("signatures", "output_names", "images", "class_names"):
            if earlier.get(key) == recorded.get(key):
                recorded.pop(key, None)
        completed = _settings(source, recorded | keys)
        settings = settings.model_copy(update={key: getattr(completed, key) for key in recorded})
        work = replace(_traced(settings, scratch), result=folder)
        return run_in_child(f"{_VERIFY}:verify_existing", work, scratch, timeout=settings.timeout)


def _verify_server(settings: Settings, address: ServerAddress) -> Work:
    prepare_children(_TRACE, _VERIFY)
    with tempfile.TemporaryDirectory(prefix="export-pipeline-") as name:
        scratch = Path(name)
        work = _traced(_fetched(settings, scratch), scratch)
        function = f"{_VERIFY}:verify_server"
        return run_in_child(function, work, address, scratch, timeout=settings.timeout)


def _settings(source: str, keys: dict[str, Any]) -> Settings:
    return settings_from({"name": "verify", "source": source, **keys}, Path.cwd())


def _fetched(settings: Settings, scratch: Path) -> Settings:
    """The settings with their exact inputs, unpacked on this machine."""
    inputs = Inputs(settings)
    settings = inputs.settings_here(functools.cache(lambda at: str(inputs.fetch(at, scratch))))
    if not isinstance(settings.source, Location):
        return settings
    model = detect(settings.source).unpacked(scratch)
    return settings.model_copy(update={"source": Location(model.path)})


def _on_disk(settings: Settings) -> Path | None:
    """The source's SavedModel, if it is one already."""
    return detect(settings.source).saved_model if isinstance(settings.source, Location) else None


def _traced(settings: Settings, scratch: Path) -> Work:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    work = Work(settings).with_image_samples()
    work = run_in_child(f"{_TRACE}:trace", work, folder, timeout=settings.timeout)
    if settings.adds_images:
        work = run_in_child(f"{_IMAGES}:images", work, folder / "images", timeout=settings.timeout)
    return work


def _recorded(version: Path | None) -> dict[str, Any]:
    """What one of our versions knows and its files do not: renamings, its server, and `auto`."""
    if not (version and (manifest := manifest_in(version))):
        return {}
    known = {
        key: manifest.settings.get(key)
        for key in ("signatures", "output_names", "device", "server")
    }
    if notes := manifest.notes.get("images"):
        known["images"] = {key: notes[key] for key in Images.model_fields if key in notes}
    if (names := version / CLASS_NAMES_FILE).is_file():
        known["class_names"] = str(names)
    known["precision"] = "auto" if manifest.precision == "auto" else None
    return {key: value for key, value in known.items() if value}
