"""What TensorFlow Serving's `models.config` says about one model's folder."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from export_pipeline.storage import Missing, is_remote, join, read_bytes
from export_pipeline.storage.locations import split_url
from export_pipeline.transforms.errors import ExportError

MODELS_CONFIG = "models.config"
STABLE = "stable"


def parse(data: bytes, location: str) -> Any:
    """A `ModelServerConfig`."""
    # Unlike Serving's other protos, this one does not import TensorFlow.
    from google.protobuf import text_format
    from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

    try:
        return text_format.Parse(data.decode("utf-8-sig"), ModelServerConfig())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise ExportError(
            f"{location} is not a ModelServerConfig, and was left as it is: {error}. "
            "Mend or delete it, and run again."
        ) from error


def configs_beside(model_dir: str) -> list[str]:
    """Where a model's config may lie: beside its folder, and if that is a link, its target."""
    folders = [model_dir]
    if is_remote(model_dir) and not split_url(model_dir)[2]:
        return []
    if not is_remote(model_dir) and Path(model_dir).is_symlink():
        folders.append(os.path.realpath(model_dir))
    return [join(folder.rpartition("/")[0], MODELS_CONFIG) for folder in folders]


def is_at(entry: Any, folder: str) -> bool:
    """Whether an entry's base path is this folder, however it is spelled."""
    base_path = entry.base_path.removeprefix("file://")
    if is_remote(base_path) or is_remote(folder):
        return base_path.rstrip("/") == folder
    return "\0" not in base_path and os.path.realpath(base_path) == os.path.realpath(folder)


def entries_for(config: Any, model_dir: str) -> list[Any]:
    """The entries that may serve a folder, the likeliest first.

    A server may see the folder under another path, so its name is enough.
    """
    name = model_dir.rpartition("/")[2]
    found = [
        entry
        for entry in config.model_config_list.config
        if name in (entry.name, entry.base_path.rstrip("/").rpartition("/")[2])
        or is_at(entry, model_dir)
    ]
    return sorted(found, key=lambda entry: (entry.name != name, not is_at(entry, model_dir)))


def loaded(entry: Any, numbers: Collection[int]) -> set[int]:
    """Which of these versions an entry's policy has the server load."""
    policy = entry.model_version_policy
    if policy.HasField("specific"):
        return set(numbers) & set(policy.specific.versions)
    if policy.HasField("all"):
        return set(numbers)
    return set(sorted(set(numbers))[-max(policy.latest.num_versions, 1) :])


def named_versions(entry: Any) -> set[int]:
    """The versions that an entry pins or labels."""
    return {*entry.model_version_policy.specific.versions, *entry.version_labels.values()}


@dataclass(frozen=True)
class ServingEntries:
    model_dir: str
    entries: list[Any]

    @classmethod
    def read(cls, model_dir: str) -> "ServingEntries":
        entries = []
        for location in configs_beside(model_dir):
            with contextlib.suppress(Missing):
                entries += entries_for(parse(read_bytes(location), location), model_dir)
        return cls(model_dir, entries)

    @property
    def labels(self) -> dict[str, int]:
        """Those of the likeliest entry, and of any other with this very path."""
        own = self.entries[:1] + [e for e in self.entries[1:] if is_at(e, self.model_dir)]
        return dict(sorted({k: n for e in own[::-1] for k, n in e.version_labels.items()}.items()))

    @property
    def pins(self) -> bool:
        """Whether versions are chosen by number, and not for being the highest."""
        return bool(self.entries) and self.entries[0].model_version_policy.HasField("specific")

    def loaded(self, numbers: Collection[int]) -> set[int]:
        """Which of these versions a server loads. Without an entry, that is the highest."""
        return loaded(self.entries[0], numbers) if self.entries else set(sorted(numbers)[-1:])

    def needed(self, numbers: Collection[int]) -> set[int]:
        """The versions that any entry counts on. `all` takes whatever there is."""
        counted = [e for e in self.entries if not e.model_version_policy.HasField("all")]
        return set().union(
            *map(named_versions, self.entries), *(loaded(e, numbers) for e in counted)
        )
