"""Writing all of a SavedModel but its checkpoint."""

import os
import shutil
from pathlib import Path

from tensorflow.core.protobuf import saved_model_pb2

from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.savedmodel.model import MAX_PROTO_BYTES, SavedModel


def write_model(model: SavedModel, target: Path) -> None:
    """Writes the graph as it now is, the assets and the fingerprint, which covers the index."""
    proto = saved_model_pb2.SavedModel(saved_model_schema_version=1, meta_graphs=[model.meta_graph])
    if proto.ByteSize() > MAX_PROTO_BYTES:
        raise ExportError(
            "The graph is over 2 GB, which no loader reads. Hold weights in variables."
        )
    (target / "variables").mkdir(parents=True, exist_ok=True)
    (target / "saved_model.pb").write_bytes(proto.SerializeToString(deterministic=True))
    for asset in model.assets:
        if not (path := model.folder / "assets" / asset.filename).exists():
            raise ExportError(f"The asset {path} is missing. Copy the model again, whole.")
    (target / "assets").mkdir(exist_ok=True)
    for name in ("assets", "assets.extra"):
        copy_folder(model.folder / name, target / name)
    tf_private.fingerprinting_utils.write_fingerprint(str(target))


def write_with_links(model: SavedModel, target: Path) -> None:
    """Writes a model whose weights have not changed. It is for staging, as it holds links."""
    (target / "variables").mkdir(parents=True)
    for file in model.folder.glob("variables/variables.*"):
        link_file(file, target / "variables" / file.name)
    write_model(model, target)


def link_file(file: Path, link: Path) -> None:
    try:
        link.symlink_to(os.path.realpath(file))
    except OSError:
        shutil.copyfile(file, link)


def copy_folder(source: Path, target: Path) -> None:
    """Copies contents alone: a read-only source must not give a read-only copy."""
    for path in sorted(source.iterdir()) if source.is_dir() else ():
        target.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            if not any(map(path.samefile, path.parents)):  # A link may lead in a circle.
                copy_folder(path, target / path.name)
        elif path.is_file():
            shutil.copyfile(path, target / path.name)
