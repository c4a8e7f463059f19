"""Turns the objects among an export's keys into what the stages take."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from export_pipeline.api.source import in_memory, lives_here
from export_pipeline.config.fields import InMemory
from export_pipeline.config.loading import settings_from
from export_pipeline.config.settings import Settings
from export_pipeline.plan.result import Result
from export_pipeline.transforms.errors import UsageError
from export_pipeline.transforms.redaction import texts_in
from export_pipeline.transforms.sources.source import renamings
from export_pipeline.versions.scratch import private_folder


@contextlib.contextmanager
def for_stages(
    given: Mapping[str, Any],
) -> Iterator[tuple[dict[str, Any], Callable[[Result], Result]]]:
    """Yields the keys, and a function that takes our temporary files out of a result's messages."""
    keys = dict(given)
    with contextlib.ExitStack() as stack:
        if lives_here(keys["source"], keys.get("args")):
            settings = check_keys(keys)
            keys.pop("depends_on", None)  # No file can vouch for what is in memory.
            restore = settings.to_train_on and bool(settings.weights)  # Those pass through it.
            args = keys.get("args") or {}
            keys["source"] = stack.enter_context(in_memory(keys["source"], args, restore=restore))
            # The objects stay here. Stages need only the words to keep out of what they write.
            keys["args"] = {name: list(texts_in(value)) for name, value in args.items()}
        if not _are_objects(keys.get("samples")):
            yield keys, lambda result: result
            return
        from export_pipeline.api.samples import write_samples

        settings = check_keys(keys)
        folder = stack.enter_context(private_folder())
        keys |= write_samples(
            keys["samples"],
            keys.get("label"),
            lambda signature: _inputs(keys["source"], settings, signature),
            folder,
        )
        yield keys, lambda result: _reworded(result, str(folder))


def check_paths(**given: object) -> None:
    """Raises UsageError for an argument that is no path."""
    for name, value in given.items():
        if not isinstance(value, str | os.PathLike):
            raise UsageError(
                f"`{name}` must be a path, as a str or a Path, and not {type(value).__name__}."
            )


def check_keys(keys: Mapping[str, Any]) -> Settings:
    """Raises UsageError for a bad key. It touches neither the source nor the samples."""
    checked = {"name": "model", **keys, "source": "caller:model"}
    if _are_objects(keys.get("samples")):  # They may bring their labels.
        if hasattr(label := keys.get("label"), "__len__") and not isinstance(label, str):
            raise UsageError("`label` is a column's name. Give the labels as `samples=(x, y)`.")
        checked |= {"samples": "samples", "label": label or "label"}
    return settings_from(checked, Path.cwd(), check_files=False)


def _are_objects(samples: Any) -> bool:
    values = samples.values() if isinstance(samples, Mapping) else [samples]
    return samples is not None and not all(isinstance(value, str | os.PathLike) for value in values)


def _inputs(source: Any, settings: Settings, signature: str | None) -> Mapping[str, Any]:
    """The inputs of a signature. Those of a saved model or a bundle are not known this early."""
    if not isinstance(source, InMemory) or settings.preprocess:
        return {}
    from export_pipeline.transforms.tracing.endpoints import DEFAULT, trace_endpoints

    traced = trace_endpoints(source.model(), renamings(settings.signatures, source))
    return (traced.get(signature or DEFAULT) or next(iter(traced.values()))).inputs


def _reworded(result: Result, folder: str) -> Result:
    def plain(text: str) -> str:
        return re.sub(rf"({re.escape(folder)}/)?samples-\d+\.(npz|parquet)", "`samples`", text)

    warnings = tuple(map(plain, result.warnings))
    return replace(result, error=result.error and plain(result.error), warnings=warnings)
