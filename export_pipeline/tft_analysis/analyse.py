"""Sees to it that every export's transform is analysed, once, ahead of the exports."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from export_pipeline.config.settings import Preprocess, Settings
from export_pipeline.isolation import run_in_child
from export_pipeline.tft_analysis.cache import CachedAnalysis
from export_pipeline.transforms.errors import ExportError, UsageError
from export_pipeline.transforms.redaction import NOTING_QUOTES
from export_pipeline.versions import VersionStore
from export_pipeline.versions.scratch import private_folder


@dataclass(frozen=True)
class Analysed:
    """An export, with `preprocess` in its `from` form unless there is an error or it is pending."""

    settings: Settings
    error: ExportError | None = None
    pending: bool = False
    """In a dry run: the data would be analysed."""
    origin: tuple[str, ...] = ()
    """Digests of the code and data that were analysed."""


def analyse_all(
    exports: Sequence[Settings],
    output: str,
    beam_options: Sequence[str] = (),
    *,
    dry_run: bool = False,
    force: bool = False,
    import_path: Sequence[str | Path] = (),
    model_dirs: Sequence[str] = (),
) -> list[Analysed]:
    """One result for each export. Analyses are kept under `output`, and reused from there.

    Columns keep the types that they have in the live versions of `model_dirs`, one for each export.
    """
    folders = [str(folder) for folder in import_path]

    def analyse(export: Settings, timeout: float | None, stores: Sequence[str]) -> Analysed:
        assert export.preprocess
        try:
            _require_tf_transform()
            types = _live_types(stores)
            cached = CachedAnalysis(output, export.preprocess, folders, export.encoding, types)
            known = None if force else cached.find()
            if not known and dry_run:
                return Analysed(export, pending=True)
            location = known or _run(cached, beam_options, timeout)
            origin = cached.origin()
        except UsageError:
            raise
        except ExportError as error:
            return Analysed(export, error=error)
        preprocess = Preprocess.model_validate({"from": location})
        return Analysed(export.model_copy(update={"preprocess": preprocess}), origin=origin)

    sharing: dict[tuple[str, str | None], list[int]] = {}
    for index, export in enumerate(exports):
        if export.preprocess and export.preprocess.fn:
            key = (export.preprocess.model_dump_json(), export.encoding)
            sharing.setdefault(key, []).append(index)
    results = [Analysed(export) for export in exports]
    for indices in sharing.values():
        timeouts = [exports[index].timeout for index in indices]
        timeout = None if None in timeouts else max(filter(None, timeouts))
        stores = [model_dirs[index] for index in indices if model_dirs]
        shared = analyse(exports[indices[0]], timeout, stores)
        for index in indices:
            update = {"preprocess": shared.settings.preprocess}
            results[index] = replace(shared, settings=exports[index].model_copy(update=update))
    return results


def _run(cached: CachedAnalysis, beam_options: Sequence[str], timeout: float | None) -> str:
    with private_folder() as scratch:
        made, _ = run_in_child(
            NOTING_QUOTES,
            "export_pipeline.tft_analysis.job:analyse",
            *(cached, scratch, list(beam_options)),
            timeout=timeout,
            import_path=cached.import_path,
        )
        return cached.keep(*made)


def _require_tf_transform() -> None:
    if not all(map(importlib.util.find_spec, ("tensorflow_transform", "tfx_bsl"))):
        raise ExportError(
            "`preprocess.fn` needs tf.Transform, which is not installed here. It comes with "
            "export-pipeline on x86-64 Linux and arm64 macOS, as its tfx-bsl is built for no other "
            "platform. Export the transform alone on one of those, and name that version in "
            "`preprocess: {from: …}`, which works everywhere."
        )


def _live_types(model_dirs: Sequence[str]) -> dict[str, str]:
    types: dict[str, str] = {}
    for live in filter(None, (VersionStore(model_dir).live() for model_dir in model_dirs)):
        notes = live.manifest.notes if live.manifest else {}
        types = notes.get("preprocess", {}).get("analysis", {}).get("types", {}) | types
    return types
