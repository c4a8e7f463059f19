"""Why a server might not serve a version that has been published."""

import contextlib
import shlex
import stat
from collections.abc import Collection
from pathlib import Path

from export_pipeline.storage import is_remote
from export_pipeline.transforms.errors import ExportError
from export_pipeline.versions.serving_entries import STABLE, ServingEntries
from export_pipeline.versions.version import Version


def passed_over(model_dir: str, number: int, numbers: Collection[int]) -> str | None:
    """Says so if, among `numbers`, a server would go on serving another version."""
    try:
        entries = ServingEntries.read(model_dir)
    except ExportError as error:
        return str(error)
    loaded, stable = entries.loaded({*numbers, number}), entries.labels.get(STABLE, number)
    if number in loaded and stable == number:
        unloaded = [label for label, labelled in entries.labels.items() if labelled not in loaded]
        if not unloaded:
            return None
        return (
            f"models.config does not load the version labelled {unloaded[0]}, so requests for it "
            f"fail. To mend that, run {_promotion(model_dir, unloaded[0], 'N')}"
        )
    if number not in loaded and not entries.pins:
        return (
            f"version {number} is lower than version {max(loaded)} in {model_dir}: a server loads "
            "only the highest by default, and will ignore it"
        )
    other = f"{stable} as {STABLE}" if stable != number else max(loaded, default="none")
    return (
        f"version {number} is not served{f' as {STABLE}' * (number in loaded)} until it is "
        f"promoted: models.config goes on serving version {other}. To change that, run "
        f"{_promotion(model_dir, STABLE, number)}"
    )


def labels_left(model_dir: str, restored: Version) -> str | None:
    """Says so if, after a rollback, a label such as `canary` stays on what was rolled back."""
    with contextlib.suppress(ExportError):  # `passed_over` says so.
        for label, number in ServingEntries.read(model_dir).labels.items():
            if label != STABLE and restored.origin < number < restored.number:
                return (
                    f"models.config goes on serving version {number} as {label}. To change that, "
                    f"run {_promotion(model_dir, label, restored.number)}"
                )
    return None


def _promotion(model_dir: str, label: str, to: int | str) -> str:
    return f"`export-pipeline promote {shlex.join([model_dir, label])} --to={to}`"


def closed_version(version: Version) -> str | None:
    """Says so if a server under another user could not read a version."""
    if is_remote(version.path):
        return None
    folder = Path(version.path)
    for path in filter(Path.exists, [folder.parent, folder, *folder.rglob("*")]):
        mode = path.stat().st_mode
        needed = stat.S_IROTH | stat.S_IXOTH * stat.S_ISDIR(mode)
        if mode & needed != needed:
            return (
                f"a server under another user could not read {path}, whose mode is "
                f"{stat.S_IMODE(mode):o}. To open it, run `chmod -R o+rX {shlex.quote(str(path))}`"
                ", and publish with umask 022"
            )
    return None
