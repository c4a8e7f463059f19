"""A zip or tar archive that holds one model of any other kind, as a source."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources import keras_model, unpacking
from export_pipeline.transforms.sources.source import Signatures, Source, first_bytes, versions_in
from export_pipeline.transforms.text import listing

_FIRST_NAME_AT = 30  # In a zip.
_DEEPEST = 32


class ArchiveSource(Source):
    """Planning goes by the one file. What it holds is found when a stage unpacks it."""

    kind, title = "archive", "archive"

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        start = first_bytes(path)
        is_keras = start.startswith(unpacking.ZIP) and (
            path.name.endswith(keras_model.SUFFIXES)
            or (start.startswith(b"metadata.json", _FIRST_NAME_AT) and b"keras_version" in start)
        )
        return cls(path, (path,)) if unpacking.is_packed(start) and not is_keras else None

    def unpacked(self, folder: Path) -> Source:
        from export_pipeline.transforms.sources.detect import detect

        folder.mkdir(parents=True, exist_ok=True)
        root = Path(tempfile.mkdtemp(prefix="unpacked-", dir=folder), self.path.name)
        unpacking.unpack(self.path, root)
        try:
            return detect(_only_model(root).path)
        except ExportError as error:
            raise type(error)(str(error).replace(str(root), str(self.path))) from error

    def to_saved_model(self, folder: Path, signatures: Signatures | None = None) -> Path:
        return self.unpacked(folder).to_saved_model(folder / "converted", signatures)


def _only_model(root: Path) -> Source:
    """Checkpoints and bare weights are often packed beside a model. They count only without one."""
    found: list[Source] = []
    taken: set[Path] = set()
    complaints: list[ExportError] = []
    for model in _models_under(root, complaints):
        if taken.isdisjoint(model.files):
            found.append(model)
            taken.update(model.files)
    found = [model for model in found if _is_whole(model)] or found
    if len(found) > 1:
        names = listing(str(model.path.relative_to(root)) for model in found)
        raise ExportError(f"{root} holds several models: {names}. Unpack it, and give one.")
    if complaints and not (found and _is_whole(found[0])):
        raise complaints[0]
    if not found:
        files = sorted(str(file.relative_to(root)) for file in root.rglob("*") if file.is_file())
        raise ExportError(
            f"{root} holds no model. Its files are {listing(files, 6)}. Pack a SavedModel, a Keras "
            "file or another source; an archive inside an archive is not opened."
        )
    return found[0]


def _models_under(path: Path, complaints: list[ExportError], depth: int = 0) -> Iterator[Source]:
    """The outermost first. Of numbered folders, only the highest is looked into."""
    from export_pipeline.transforms.sources.detect import KINDS

    try:
        recognised = (kind.recognise(path) for kind in KINDS)
        model = next(filter(None, recognised), None)
    except ExportError as error:
        complaints.append(error)
        return
    if model and not isinstance(model, ArchiveSource) and not (model.checkpoint and path.is_file()):
        yield model
    older = versions_in(path)[:-1]
    for child in sorted(path.iterdir()) if path.is_dir() and depth < _DEEPEST else ():
        # An Estimator leaves its training graph beside its checkpoints.
        is_training_graph = model and model.checkpoint and child.name == "graph.pbtxt"
        if not (child in older or child.name.startswith(".") or is_training_graph):
            yield from _models_under(child, complaints, depth + 1)


def _is_whole(model: Source) -> bool:
    from export_pipeline.transforms.sources.keras_archive import is_weights_only

    return not (model.checkpoint or is_weights_only(model.path))
