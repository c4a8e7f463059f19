"""Keeps a link in a model's folder from publishing a file that is no part of the model."""

import re
from collections.abc import Sequence
from pathlib import Path

from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.sources.saved_model import MODEL_FILES

_OWN = re.compile(
    r"(transform_fn/)?(saved_model\.pb(txt)?|fingerprint\.pb|keras_metadata\.pb"
    r"|variables/variables(\.index|\.data-\d+-of-\d+))|(transformed_)?metadata/(schema\.pbtxt|asset_map)"
)
_CONTENT_HASH = re.compile("[0-9a-f]{30}")


def refuse_outside_links(folder: Path, files: Sequence[Path]) -> None:
    """For a SavedModel or a tf.Transform output. Files that a loader reads may lie anywhere.

    Any other has to lie in the folder, or be kept in the same way as the graph.
    """
    graphs = [file for file in files if file.name in MODEL_FILES and _is_own(folder, file)]
    for file in files:
        real = file.resolve()
        if real.is_relative_to(folder.resolve()) or _is_own(folder, file):
            continue
        if not any(_is_kept_with(graph, real) or _is_asset(graph, file) for graph in graphs):
            raise Refused(
                f"{file} leads through a link to {real}, which is no part of the model. Remove "
                "the link, or replace it with a copy if that is meant to be published."
            )


def _is_kept_with(graph: Path, real: Path) -> bool:
    """In the model that the graph is a link into, or in a cache such as a hub's or git-annex's."""
    if (real_graph := graph.resolve()).name in MODEL_FILES:
        return real.is_relative_to(real_graph.parent)
    are_hashed = all(_CONTENT_HASH.search(path.name) for path in (real, real_graph))
    return are_hashed or real.parent == real_graph.parent


def _is_own(folder: Path, file: Path) -> bool:
    return bool(_OWN.fullmatch(file.relative_to(folder).as_posix()))


def _is_asset(graph: Path, file: Path) -> bool:
    """Looks for the `filename` of an AssetFileDef, as parsing the graph would need TensorFlow."""
    if not file.is_relative_to(assets := graph.with_name("assets")):
        return False
    name = bytes(file.relative_to(assets))
    if graph.suffix == ".pbtxt":
        return name in graph.read_bytes()
    size = [len(name)] if len(name) < 128 else [len(name) & 127 | 128, len(name) >> 7]
    return bytes([0x12, *size]) + name in graph.read_bytes()
