"""Gives a version a label in `models.config`, by steps that TensorFlow Serving accepts.

Serving refuses a whole config in which a label moves to a version that it has not loaded, and so
never comes to load it (`UpdateModelVersionLabelMap` in its server_core.cc). Such a move takes two
writes, with one of the server's polls between them. A new label needs only one, on a server with
`LABELS_FLAG`; and without that flag no server starts on a config with labels.
"""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from export_pipeline.storage import is_remote, join
from export_pipeline.storage.schemes import backend_for
from export_pipeline.transforms.errors import ExportError, UsageError
from export_pipeline.versions.serving_config import add_entry, edit_config, pin
from export_pipeline.versions.serving_entries import (
    STABLE,
    configs_beside,
    entries_for,
    loaded,
    named_versions,
)
from export_pipeline.versions.store import VersionStore, no_versions, refuse_pattern
from export_pipeline.versions.version import Version, numbered

LABELS_FLAG = "--allow_version_labels_for_unavailable_models"
POLL_SECONDS = 35.0
_LABEL = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,62}")


def promote(
    store: VersionStore,
    label: str,
    to: int | None = None,
    poll_seconds: float = POLL_SECONDS,
    sleep: Callable[[float], None] = time.sleep,
) -> Version:
    """Labels version `to`, or the newest. A server must read its config within `poll_seconds`."""
    if not _LABEL.fullmatch(label):
        raise UsageError(
            f"{label!r} cannot be a label, which is part of a URL. Give a short word, such as "
            "stable or canary. --to=N chooses the version."
        )
    version, location = _servable(store, to), _config_of(store.model_dir)
    must_move = False

    def load(config: Any) -> None:
        nonlocal must_move
        entry, numbers = _entry(config, store, version), store.numbers()
        policy = entry.model_version_policy
        is_default = not policy.HasField("specific") and policy.latest.num_versions <= 1
        others = set() if is_default and label == STABLE else loaded(entry, numbers)
        pin(entry, {version.number, *others, *named_versions(entry)})
        must_move = entry.version_labels.get(label, version.number) != version.number
        if not must_move:
            entry.version_labels[label] = version.number

    def move(config: Any) -> None:
        entry = _entry(config, store, version)
        if version.number not in loaded(entry, store.numbers()):
            raise ExportError(f"{location} was changed meanwhile, so {label} stays. Run again.")
        unlabelled = entry.version_labels.get(label)
        entry.version_labels[label] = version.number
        pin(entry, named_versions(entry) - {unlabelled})

    is_fresh = edit_config(location, load)
    if must_move:
        # The server may not even have read an earlier command's config yet.
        written = None if is_fresh else backend_for(location).stat(location)
        age = max(time.time() - written.modified, 0) if written else 0
        if age < poll_seconds:
            sleep(poll_seconds - age)
        edit_config(location, move)
    return version


def _servable(store: VersionStore, to: int | None) -> Version:
    if not (versions := store.models()):
        raise no_versions(store.model_dir)
    version = versions[-1] if to is None else numbered(versions, to)
    if version.kind == "training":
        raise ExportError(
            f"{version.path} is no SavedModel, so no server loads it. Choose another."
        )
    if problems := store.check(version):
        raise ExportError(f"{version.path} is damaged: {'; '.join(problems)}. Choose another.")
    return version


def _config_of(model_dir: str) -> str:
    if not (locations := configs_beside(model_dir)):
        raise ExportError(f"No models.config can lie beside {model_dir}. Use a folder in it.")
    return next(filter(backend_for(model_dir).stat, locations), locations[0])


def _entry(config: Any, store: VersionStore, version: Version) -> Any:
    """The model's entry, which is added if there is none."""
    output, _, name = store.model_dir.rpartition("/")
    entries = entries_for(config, store.model_dir)
    entry = entries[0] if entries else add_entry(config, name, join(_root(config, output), name))
    if version.number not in store.numbers():
        raise ExportError(f"{version.path} has just been pruned. Choose another.")
    refuse_pattern(entry.base_path)
    folder = Path(entry.base_path)
    is_in_sight = not is_remote(entry.base_path) and folder.is_dir()
    if is_in_sight and not (folder / version.path.rpartition("/")[2]).exists():
        raise ExportError(
            f"models.config serves {entry.name} from {folder}, which has no version "
            f"{version.number}. Copy it there, or change that base_path."
        )
    return entry


def _root(config: Any, output: str) -> str:
    """Where the server finds the output folder, as the entries of its other models tell."""
    names = backend_for(output).children(output)
    for entry in config.model_config_list.config:
        root, _, name = entry.base_path.rstrip("/").rpartition("/")
        if name == entry.name and name in names:
            return str(root)
    return output
