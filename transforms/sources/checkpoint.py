"""A checkpoint as a source, and the order of those in a training folder."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from google.protobuf.text_encoding import CUnescape

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources.source import Signatures, Source

STATE_FILE = "checkpoint"
PART = re.compile(r"(.+)\.(index|meta|data-\d{5}-of-\d{5})")
"""One of a checkpoint's files. The first group is its prefix."""


class CheckpointSource(Source):
    """Its `path` is its prefix. It is also named by one of its files, or as a folder's newest."""

    kind, title = "checkpoint", "checkpoint"

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        if not is_prefix(path):
            if path.is_file() and (part := PART.fullmatch(path.name)):
                path = path.parent / part[1]
            else:
                is_state = path.name == STATE_FILE and path.is_file()
                path = (checkpoints_in(path.parent if is_state else path) or [path])[-1]
        return cls(path, files_of(path)) if is_prefix(path) else None

    @property
    def checkpoint(self) -> Path:
        return self.path

    def to_saved_model(self, folder: Path, signatures: Signatures | None = None) -> Path:
        from export_pipeline.transforms.sources import meta_graph

        if signatures and not any(isinstance(named, str) for named in signatures.values()):
            meta_graph.saved_model_from_meta(self, signatures, folder)
            return folder
        if not meta_graph.meta_file(self.path).is_file():
            raise ExportError(
                f"{self.path} is a checkpoint: it holds weights and no graph to serve. Write a "
                "builder that makes the model and load these with `weights: [{restore: {from: "
                "...}}]`, or publish the weights alone with `format: checkpoint`."
            )
        placeholders = ", ".join(meta_graph.placeholders_in(self.path)) or "none"
        raise ExportError(
            f"{self.path} is a TF1 checkpoint, whose graph has no signature. Name its tensors: "
            "`signatures: {serving_default: {inputs: {x: 'x:0'}, outputs: {y: 'Softmax:0'}}}`. "
            f"Its placeholders include: {placeholders}."
        )


def is_prefix(path: Path) -> bool:
    return (path.parent / f"{path.name}.index").is_file()


def files_of(prefix: Path) -> tuple[Path, ...]:
    files = _parts_in(prefix.parent)
    return tuple(sorted(prefix.parent / part[0] for part in files if part[1] == prefix.name))


def checkpoints_in(folder: Path) -> list[Path]:
    """The prefixes of a folder's checkpoints, oldest first.

    The state file decides: a higher step than those that it lists is left over from an earlier
    run. One that lists only the newest, as `Checkpoint.save` writes it, leaves the lower steps in.
    """
    names = [part[1] for part in _parts_in(folder) if part[2] == "index"]
    names.sort(key=lambda name: (step_of(name), name))
    listed = _listed_in(folder / STATE_FILE) if names else []
    if present := [name for name in listed if name in names]:
        lower = [n for n in names if n not in present and step_of(n) <= step_of(present[0])]
        names = present if len(listed) > 1 else lower + present
    return [folder / name for name in names]


def step_of(name: str) -> list[int]:
    """`ckpt-12` counts by its end; `cp-0012.ckpt` and `weights.12-0.35` by all their numbers."""
    return [int(n) for n in re.findall(r"-([0-9]+)$", name) or re.findall("[0-9]+", name)]


def _parts_in(folder: Path) -> Iterator[re.Match[str]]:
    for file in folder.iterdir() if folder.is_dir() else ():
        if part := PART.fullmatch(file.name):
            yield part


def _listed_in(state: Path) -> list[str]:
    """The names in a state file, the newest last. Their folder may have been moved since."""
    text = state.read_bytes().decode(errors="replace") if state.is_file() else ""
    names: list[str] = []
    for key in ("all_model_checkpoint_paths", "model_checkpoint_path"):
        for path in re.findall(rf'^\s*{key}: *"(.*)"', text, re.MULTILINE):
            with contextlib.suppress(ValueError):  # Edited by hand, with bare backslashes.
                path = CUnescape(path).decode()
            name = re.split(r"[/\\]", path)[-1]
            names = [*(other for other in names if other != name), name]
    return names
