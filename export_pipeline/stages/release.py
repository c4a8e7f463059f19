"""The last check before publishing: the result against the live version, and against `quality`."""

import contextlib
import functools
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from export_pipeline import storage
from export_pipeline.config.fields import Location
from export_pipeline.stages.work import Notes, RefusedWithNotes, Work, manifest_in
from export_pipeline.transforms.errors import ExportError, UsageError
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.gate.quality.baseline import Unanswered, read_baseline
from export_pipeline.transforms.gate.quality.review import Baseline, Review, review
from export_pipeline.transforms.gate.quality.scores import Scores
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.runner import ModelRunner
from export_pipeline.transforms.samples.calls import plan_calls
from export_pipeline.transforms.samples.slices import read_slices
from export_pipeline.transforms.savedmodel.interface import client_changes
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.sources.saved_model import MODEL_FILES
from export_pipeline.transforms.text import bulleted
from export_pipeline.transforms.tft_bundle.labels import moved_ids

_NUMBERED_BY_KERAS = re.compile(r"input `(input|input_layer|keras_tensor)_\d+` was added")


def release(work: Work, folder: Path) -> Work:
    """Sets notes["quality"], ["slices"] and ["baseline"], or raises `Refused` with them."""
    with tempfile.TemporaryDirectory(prefix="export-pipeline-") as scratch:
        check = _Release(work, Path(scratch))
        breaks = check.client_breaks()
        found = check.quality()
    notes = check.notes
    if found.quality:
        notes["quality"] = found.quality
    if found.slices:
        notes["slices"] = found.slices
    sections = []
    if breaks:
        sections.append(_breaking(breaks, check.live_title))
    if found.failures:
        sections.append(f"The result is not good enough to publish:{bulleted(found.failures)}")
    warnings = (*check.cautions, *found.warnings)
    quoting = (*filter(None, [check.broken]), *found.slice_warnings)
    if sections:
        raise RefusedWithNotes("\n".join(sections), work.notes | notes, warnings + quoting)
    return replace(work.with_notes(*warnings, **notes), sample_warnings=quoting)


def _breaking(breaks: list[str], title: str) -> str:
    advice = "Keep the signatures as they were, or set `compatible: false` once clients are ready."
    if any(map(_NUMBERED_BY_KERAS.search, breaks)):
        advice += " Keras numbers the inputs that have no name, so give each its old `name`."
    return "\n  ".join([f"The result would break the clients of {title}:", *breaks]) + f"\n{advice}"


def _as_names(sentences: list[str]) -> list[str]:
    """Reports withhold what is in quotation marks, as it may be a cell. These are the model's."""
    return [sentence.replace("'", "`") for sentence in sentences]


class _Release:
    def __init__(self, work: Work, scratch: Path) -> None:
        self._work, self._settings, self._scratch = work, work.settings, scratch
        self._folders: dict[str, Path] = {}
        self.live_title = f"the live version {work.live.number}" if work.live else ""
        self.notes: Notes = {}
        self.cautions: list[str] = []
        self.broken = ""
        """Says why the live version could not be asked."""

    def client_breaks(self) -> list[str]:
        live, result = self._work.live, self._work.result
        if not (live and result and self._settings.compatible):
            return []
        new, breaks = SavedModel(result), []
        with self._unless_broken():
            changes, cautions = client_changes(self._graph(live.location), new)
            if moved := self._moved_ids(live.location):
                changes.append(
                    f"The transform gives {len(moved)} classes of the label other ids, so that "
                    f"{min(moved)} now means what {moved[min(moved)]} did. A fixed vocabulary "
                    "keeps them."
                )
            if changes:  # Only a version that loads has clients.
                with ModelRunner.source(self._fetched(live.location)) as runner:
                    if error := runner.load_error("cpp"):
                        raise error
            breaks, self.cautions = _as_names(changes), _as_names(cautions)
        return breaks

    def quality(self) -> Review:
        if not self._work.scores:
            return Review()
        settings, scores = self._settings, Scores.load(self._work.scores)
        files = settings.samples
        assert files

        def columns_for(signature: str) -> dict[str, Any]:
            file = files if isinstance(files, str) else files[signature]
            return read_slices(file, settings.slices, settings.encoding)

        found = review(scores, self._baseline(scores), Limits.of(settings, None, None), columns_for)
        if self._work.has_baseline and settings.source and not (found.quality or self.broken):
            found.failures.append(
                "No output predicts the labels, so a worse model would go unnoticed. Give `label` "
                "as class numbers from 0, or names that the model gives, or set `baseline: none`."
            )
        return found

    def _baseline(self, scores: Scores) -> Baseline | None:
        named, live, numbered = self._settings.baseline, self._work.live, self._work.baseline
        if not scores.signatures:  # The gate has said that no output predicts the labels.
            return None
        if named == "live" and live and self._settings.source:
            with self._unless_broken():
                return self._read(self.live_title, live.location, scores)
        elif isinstance(named, int) and not numbered:
            raise UsageError(f"There is no store here to hold version {named}. Give its path.")
        elif numbered or isinstance(named, Location):
            title = f"version {named}" if numbered else f"the baseline {Path(str(named)).name}"
            try:
                return self._read(title, numbered.location if numbered else str(named), scores)
            except ExportError as error:
                raise ExportError(
                    f"`baseline`: {title} {_fault(error)} Name another, or none."
                ) from error
        return None

    def _read(self, title: str, location: str, scores: Scores) -> Baseline:
        work = self._work
        assert work.reference
        names = {name: (work.signatures or {}).get(name, name) for name in scores.signatures}
        folder, source = self._fetched(location), SavedModel(work.reference)
        calls_for = functools.partial(self._calls, self._moved_ids(location))
        baseline = read_baseline(folder, title, source, names, calls_for, self._settings.outputs)
        self.notes["baseline"] = title
        return baseline

    def _moved_ids(self, location: str) -> dict[int, int]:
        """Where a vocabulary numbers the label's classes: that model's id for each of ours."""
        ours = self._work.notes.get("preprocess", {}).get("class_ids")
        if not ours or not (manifest := manifest_in(self._fetched(location))):
            return {}
        return moved_ids(manifest.notes.get("preprocess", {}).get("class_ids", {}), ours)

    def _calls(
        self, moved: Mapping[int, int], model: SavedModel, signatures: Mapping[str, str]
    ) -> Iterable[Call]:
        settings, samples = self._settings, self._settings.samples
        if isinstance(samples, dict):
            samples = {name: samples[name] for name in signatures}
        plan = plan_calls(
            model, samples, settings.label, signatures, (), encoding=settings.encoding
        )
        return (_relabelled(call, moved) for call in plan.calls)

    def _graph(self, location: str) -> SavedModel:
        """Signatures can be compared without bringing the weights from a bucket."""
        if not storage.is_remote(location):
            return SavedModel(location)
        files = [file for file in storage.files_at(location) if file.name in MODEL_FILES]
        return SavedModel(storage.fetch(location, self._scratch / "graph", files))

    def _fetched(self, location: str) -> Path:
        """The model there, as a SavedModel on this machine."""
        if location not in self._folders:
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            source = storage.fetch_source(location, folder)
            self._folders[location] = source.to_saved_model(folder / "traced")
        return self._folders[location]

    @contextlib.contextmanager
    def _unless_broken(self) -> Iterator[None]:
        """A broken live version must not block its replacement. Trouble with storage does."""
        try:
            yield
        except ExportError as error:
            if isinstance(error, storage.StorageError) and not isinstance(error, storage.Missing):
                raise
            self.broken = (
                f"The result was not compared with {self.live_title}, which {_fault(error)}"
            )


def _relabelled(call: Call, moved: Mapping[int, int]) -> Call:
    if not moved or call.labels is None:
        return call
    return replace(call, labels=np.vectorize(lambda label: moved.get(label, label))(call.labels))


def _fault(error: ExportError) -> str:
    does = "answers none of the samples" if isinstance(error, Unanswered) else "does not load"
    return f"{does}: {str(error).rstrip('.')}."
