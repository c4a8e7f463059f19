"""Keeps TensorFlow Serving's `models.config` in step with the models in one output folder."""

from collections.abc import Callable, Collection
from typing import Any

from export_pipeline.storage import absolute, join
from export_pipeline.storage.locations import AnyLocation, version_number
from export_pipeline.storage.parallel import in_parallel
from export_pipeline.storage.schemes import backend_for
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources.saved_model import MODEL_FILES
from export_pipeline.versions.serving_entries import (
    MODELS_CONFIG,
    is_at,
    loaded,
    named_versions,
    parse,
)


def edit_config(location: str, edit: Callable[[Any], None]) -> bool:
    """Applies `edit` to the parsed config, again after a race. Returns whether the file changed."""
    from export_pipeline.versions.config_text import rewritten

    def change(data: bytes) -> bytes:
        before, config = parse(data, location), parse(data, location)
        edit(config)
        if config == before:
            return data
        names = [entry.name for entry in before.model_config_list.config]
        if before.HasField("custom_model_config") or len(set(names)) < len(names):
            raise ExportError(
                f"{location} was left as it is: it must be a model_config_list that names each "
                "model once. Mend it, and run again."
            )
        return rewritten(data.decode("utf-8-sig"), config, location.rpartition("/")[0]).encode()

    return backend_for(location).update(location, change)


def add_entry(config: Any, name: str, base_path: str) -> Any:
    return config.model_config_list.config.add(
        name=name, base_path=base_path, model_platform="tensorflow"
    )


def pin(entry: Any, numbers: Collection[int]) -> None:
    """Has the server load just these versions, and the labelled ones."""
    policy, wanted = entry.model_version_policy, {*numbers, *entry.version_labels.values()}
    if not policy.HasField("all") and wanted != set(policy.specific.versions):
        policy.specific.versions[:] = sorted(wanted)


def write_models_config(
    output: AnyLocation,
    names: Collection[str],
    *,
    served_from: str | None = None,
    failed: Collection[str] = (),
    unserved: Collection[str] = (),
) -> str | None:
    """Lists these models in `output`/models.config, atomically. Returns its location, if any.

    The `unserved` are taken out, and the entries of the `failed` stay as they are. A folder with no
    SavedModel version is taken out too: one missing base path stops a server's poll of them all.
    """
    folder = absolute(output)
    location = join(folder, MODELS_CONFIG)
    stranded: list[str] = []

    def edit(config: Any) -> None:
        stranded.clear()
        entries = {entry.name: entry for entry in config.model_config_list.config}
        local = [name for name, entry in entries.items() if is_at(entry, join(folder, name))]
        ours = list(dict.fromkeys([*names, *local]))
        found = in_parallel(lambda name: _servable_numbers(join(folder, name)), ours)
        for name, numbers in zip(ours, found, strict=True):
            base_path, entry = join(served_from or folder, name), entries.get(name)
            is_here = entry is not None and (name in local or is_at(entry, base_path))
            if name in unserved or not numbers:
                if name in local or (is_here and name in unserved):
                    config.model_config_list.config.remove(entry)
            elif entry is None:
                add_entry(config, name, base_path)
            elif name in names and name not in failed:
                if is_here or named_versions(entry) <= numbers:
                    _serve(entry, base_path, numbers)
                else:
                    stranded.append(f"{name} from {entry.base_path}")

    edit_config(location, edit)
    if stranded:
        raise ExportError(
            f"{location} goes on serving {', '.join(stranded)}: it pins or labels versions that "
            f"{folder} lacks. Take out those pins and labels, and run again."
        )
    return location if backend_for(location).stat(location) else None


def _serve(entry: Any, base_path: str, numbers: set[int]) -> None:
    entry.base_path = base_path
    # Under `latest`, a new version pushes a labelled one out, and the label's requests fail.
    if not set(entry.version_labels.values()) & numbers <= loaded(entry, numbers):
        pin(entry, named_versions(entry) | loaded(entry, numbers))


def _servable_numbers(model_dir: str) -> set[int]:
    """What a server takes for versions; none unless one of them is a SavedModel."""
    children = backend_for(model_dir).children
    found = {name: n for name in children(model_dir) if (n := version_number(name)) is not None}
    inside = (children(join(model_dir, name)) for name in reversed(found))
    return set(found.values()) if any(set(MODEL_FILES) & set(names) for names in inside) else set()
