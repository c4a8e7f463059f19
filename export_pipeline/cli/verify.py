"""`verify SOURCE RESULT`: the gate alone."""

import argparse
import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from export_pipeline import storage
from export_pipeline.cli import terminal
from export_pipeline.config.fields import FunctionName
from export_pipeline.config.flags import add_setting_flags, settings_in
from export_pipeline.config.loading import settings_from
from export_pipeline.config.settings import Settings
from export_pipeline.isolation import prepare_children, run_in_child
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import ExportError, Refused, UsageError
from export_pipeline.transforms.sources.detect import detect
from export_pipeline.versions.manifest import MANIFEST, Manifest

HELP = "Check that a model answers as its source does, and publish nothing."

_KEYS = (
    *("samples", "label", "max_error", "min_agreement", "max_accuracy_drop", "verify"),
    *("precision", "signatures", "args", "device", "timeout", "trust_lambda_layers"),
)
_TRACE = "export_pipeline.stages.trace"
_VERIFY = "export_pipeline.stages.verify"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a builder, or any kind of model file")
    parser.add_argument("result", metavar="RESULT", help="a model, or a folder of versions")
    add_setting_flags(parser, _KEYS)


def run(options: argparse.Namespace) -> int:
    flags = settings_in(options)
    settings = _settings(options.source, flags)
    result = _settings(options.result, {"trust_lambda_layers": settings.trust_lambda_layers})
    prepare_children(_TRACE, _VERIFY)
    with tempfile.TemporaryDirectory(prefix="export-pipeline-") as scratch:
        try:
            with terminal.progress("verifying"):
                work = _verified(options.source, flags, result, Path(scratch))
        except UsageError:
            raise
        except ExportError as refusal:
            gate = refusal.gate if isinstance(refusal, Refused) else None
            return _conclude(options, gate, (), str(refusal))
    return _conclude(options, work.notes["gate"], work.warnings, None)


def _settings(source: str, keys: dict[str, Any]) -> Settings:
    return settings_from({"name": "verify", "source": source, **keys}, Path.cwd())


def _verified(source: str, flags: dict[str, Any], result: Settings, scratch: Path) -> Work:
    result = _fetched(result, scratch)
    folder = _on_disk(result) or _traced(result, scratch).traced
    assert folder
    settings = _fetched(_settings(source, flags), scratch)
    recorded = _recorded(folder)
    # An earlier version of the same export has had its signatures renamed already.
    earlier = _on_disk(settings)
    if earlier and _recorded(earlier).get("signatures") == recorded.get("signatures"):
        recorded.pop("signatures", None)
    completed = _settings(source, recorded | flags)
    settings = settings.model_copy(update={key: getattr(completed, key) for key in recorded})
    work = replace(_traced(settings, scratch), result=folder)
    return run_in_child(f"{_VERIFY}:verify_existing", work, scratch, timeout=settings.timeout)


def _fetched(settings: Settings, scratch: Path) -> Settings:
    return settings.map_locations(
        lambda at: str(storage.fetch(at, scratch, newest_only=at == settings.source))
    )


def _on_disk(settings: Settings) -> Path | None:
    """The source's SavedModel, if it is one already."""
    if not settings.source or isinstance(settings.source, FunctionName):
        return None
    found = detect(settings.source)
    return found.saved_model if found.kind in ("savedmodel", "transform") else None


def _traced(settings: Settings, scratch: Path) -> Work:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    return run_in_child(f"{_TRACE}:trace", Work(settings), folder, timeout=settings.timeout)


def _recorded(version: Path) -> dict[str, Any]:
    """What one of our versions knows and its files do not: renamings, devices, and `auto`."""
    with contextlib.suppress(OSError, ExportError):
        manifest = Manifest.from_bytes((version / MANIFEST).read_bytes(), str(version))
        known = {key: manifest.settings.get(key) for key in ("signatures", "device")}
        known["precision"] = "auto" if manifest.precision == "auto" else None
        return {key: value for key, value in known.items() if value}
    return {}


def _conclude(
    options: argparse.Namespace,
    gate: dict[str, Any] | None,
    warnings: tuple[str, ...],
    error: str | None,
) -> int:
    if options.json:
        verdict = {"passed": not error, "error": error, "warnings": warnings, "gate": gate}
        terminal.print_json({"source": options.source, "result": options.result} | verdict)
    elif gate:
        _print_figures(gate)
        word, style = ("refused", "bold red") if error else ("passed", "green")
        terminal.stdout().print(terminal.text(word, style), terminal.text(_basis(gate)))
    for warning in warnings:
        terminal.print_warning(warning)
    if error:
        terminal.print_error(error)
    return int(bool(error))


def _print_figures(gate: dict[str, Any]) -> None:
    console = terminal.stdout()
    figures = ("error", "at most", "agreement", "at least")
    table = terminal.table("signature", "output", "loader", *figures, right=figures)
    for row in gate["outputs"]:
        numbers = (row[key] for key in ("error", "error_limit", "agreement", "agreement_limit"))
        cells = ("" if number is None else f"{number:.4g}" for number in numbers)
        table.add_row(*map(terminal.text, (row["signature"], row["output"], row["loader"], *cells)))
    if gate["outputs"]:
        console.print(table, "")
    if accuracy := gate["accuracy"]:
        console.print(f"accuracy {accuracy['source']:.4f} -> {accuracy['result']:.4f}")
    if latency := gate["latency"]:
        times = f"{latency['source_ms']:.3g} ms -> {latency['result_ms']:.3g} ms"
        console.print(f"latency {times} at batch {latency['rows']}")
    for loader, why in gate["skipped"].items():
        console.print(terminal.text(f"{loader} loader: {why}"))


def _basis(gate: dict[str, Any]) -> str:
    if gate["mode"] != "outputs":
        return f"with --verify={gate['mode']}: no answers were compared"
    return f"on {gate['rows']} {'sample' if gate['inputs'] == 'samples' else 'generated'} rows"
