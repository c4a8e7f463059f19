"""`verify SOURCE RESULT`: the gate alone."""

import argparse

from export_pipeline.cli import terminal
from export_pipeline.cli.summary import print_quality, rows_checked
from export_pipeline.config.flags import add_setting_flags, settings_in
from export_pipeline.report import figures
from export_pipeline.report.figures import Json
from export_pipeline.transforms.errors import ExportError, UsageError

HELP = "Check that a model answers as its source does, and publish nothing."

_KEYS = (
    *("samples", "label", "encoding", "max_error", "min_agreement", "max_accuracy_drop", "verify"),
    *("precision", "signatures", "args", "device", "server", "timeout", "trust_lambda_layers"),
    *("outputs", "quality", "slices", "baseline", "allow_nan"),
    *("output_names", "images", "class_names"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a builder, or any kind of model file")
    parser.add_argument(
        "result",
        metavar="RESULT",
        help="a model, a folder of versions, or grpc://HOST:PORT/NAME[/VERSION]",
    )
    add_setting_flags(parser, _KEYS)


def run(options: argparse.Namespace) -> int:
    from export_pipeline.pipeline.verify import verify_models  # Late, so that --help does not wait.
    from export_pipeline.stages.work import Notes, RefusedWithNotes

    notes, error = Notes(), None
    warnings: tuple[str, ...] = ()
    try:
        with terminal.progress("verifying"):
            work = verify_models(options.source, options.result, settings_in(options))
        notes, warnings = work.notes, work.warnings + work.sample_warnings
    except UsageError:
        raise
    except ExportError as failure:
        error = str(failure)
        if isinstance(failure, RefusedWithNotes):
            notes, warnings = failure.notes, failure.warnings
    gate = notes.get("gate")
    if options.json:
        verdict = {"passed": not error, "error": error, "warnings": warnings, "gate": gate}
        found = {name: notes.get(name) for name in ("quality", "slices")}
        terminal.print_json({"source": options.source, "result": options.result} | verdict | found)
    elif gate:
        _print_figures(gate)
        print_quality(notes)
        word, style = ("refused", "bold red") if error else ("passed", "green")
        terminal.stdout().print(terminal.text(word, style), terminal.text(_basis(gate)))
    for warning in warnings:
        terminal.print_warning(warning)
    if error:
        terminal.print_error(error)
    return int(bool(error))


def _print_figures(gate: Json) -> None:
    console = terminal.stdout()
    columns = ("error", "at most", "agreement", "at least")
    keys = ("error", "error_limit", "agreement", "agreement_limit")
    rows = []
    for output in gate["outputs"]:
        names = {key: output[key] for key in ("signature", "output", "kind", "loader")}
        cells = (figures.formatted(output[key], ".4g", "") for key in keys)
        rows.append(names | dict(zip(columns, cells, strict=True)))
    if rows:
        console.print(terminal.table(rows, right=columns), "")
    if latency := gate["latency"]:
        time = figures.number(latency["result_ms"])
        console.print(terminal.text(f"latency {time} ms, {figures.latency_note(latency)}"))
    for loader, why in gate["skipped"].items():
        console.print(terminal.text(f"{loader} loader: {why}"))


def _basis(gate: Json) -> str:
    if gate["mode"] != "outputs":
        return f"with --verify={gate['mode']}: no answers were compared"
    return f"on {rows_checked(gate)}"
