"""The results of a run for people: one export in some detail, or many as a table."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from export_pipeline.cli import terminal
from export_pipeline.plan.result import Result
from export_pipeline.report import figures, quality
from export_pipeline.report.figures import Json

_STYLES = {
    "published": "green",
    "checked": "green",
    "unchanged": "dim",
    "held": "yellow",
    "planned": "cyan",
    "failed": "bold red",
}
_FIGURES = ("version", "source", "result", "ratio", "error", "agreement")
_MOST_SLICES = 20


def print_summary(results: Sequence[Result]) -> None:
    if len(results) == 1:
        _print_details(results[0])
    else:
        _print_table(results)


def _print_details(result: Result) -> None:
    heading = [
        terminal.text(f"{result.name}:", "bold"),
        terminal.text(result.status, _STYLES[result.status]),
        *([terminal.text(_nearby(result.path))] if result.status == "published" else []),
        *([terminal.text(f"({why})", "dim")] if (why := _why(result)) else []),
    ]
    terminal.stdout().print(*heading, soft_wrap=True)
    if result.status in ("published", "checked"):
        for label, value in _details(result):
            line = (terminal.text(f"  {label:9}", "dim"), terminal.text(value))
            terminal.stdout().print(*line, soft_wrap=True)
    if result.status != "unchanged" and result.notes.keys() & {"baseline", "slices"}:
        print_quality(result.notes)


def print_quality(notes: Json) -> None:
    _print_rows(quality.metric_rows(notes.get("quality", {})))
    _print_rows(quality.slice_rows(notes.get("slices", []), briefly=True))


def _print_rows(rows: list[quality.Row]) -> None:
    if not rows:
        return
    hidden = "interval" if "slice" in rows[0] else None
    shown = [{name: row[name] for name in row if name != hidden} for row in rows[:_MOST_SLICES]]
    terminal.stdout().print("", terminal.table(shown, quality.FIGURES), sep="\n")
    if len(rows) > _MOST_SLICES:
        terminal.stdout().print(f"And {len(rows) - _MOST_SLICES:,} more, which --json lists.")


def _details(result: Result) -> Iterator[tuple[str, str]]:
    cells, notes = _cells(result), result.notes
    plan, gate = notes.get("plan", {}), notes.get("gate", {})
    if cells["ratio"]:
        yield "size", f"{cells['source']} -> {cells['result']} ({cells['ratio']})"
    if before := plan.get("source_precision"):
        after = plan.get("precision") or before
        yield "precision", before if before == after else f"{before} -> {after}"
    if (timed := gate.get("latency")) and timed["change"] != "none":
        times = " -> ".join(f"{figures.number(timed[ms])} ms" for ms in ("source_ms", "result_ms"))
        yield "latency", f"{times} for {figures.counted(timed['rows'], 'row')}, on this host"
    if tracked := {kind: len(found) for kind, found in notes.get("tracked", {}).items() if found}:
        counts = (figures.counted(n, kind.removesuffix("s")) for kind, n in tracked.items())
        yield "tracked", ", ".join(counts)
    for node in notes.get("stripped", ()):
        yield "stripped", f"{node['kind']} {node['node']} {node['detail']}".rstrip()
    if chosen := notes.get("images"):
        yield "images", figures.images(chosen)
    yield "gate", _checked(gate)
    if cells["error"]:
        yield "error", _worst(gate, "error", cells["error"])
    if cells["agreement"]:
        yield "agreement", _worst(gate, "agreement", cells["agreement"])
    if baseline := notes.get("baseline"):
        yield "held to", baseline
    elif main := next(iter(notes.get("quality", {}).items()), None):
        yield main[0], f"{main[1]['source']:.4g} -> {main[1]['result']:.4g}"


def _checked(gate: Json) -> str:
    if gate.get("mode", "none") == "none":
        return "not run"
    names = [figures.LOADERS.get(name, name) for name in gate["loaders"]]
    loaders = f"in the {' and '.join(names)} loader{'s' * (len(names) > 1)}"
    if gate["mode"] == "load" or not gate.get("rows"):
        return f"loads {loaders}"
    return f"passed on {rows_checked(gate)}, {loaders}"


def rows_checked(gate: Json) -> str:
    kind = "sample" if gate["inputs"] == "samples" else "generated"
    return f"{gate['rows']} {kind} row{'s' * (gate['rows'] != 1)}"


def _worst(gate: Json, figure: str, shown: str) -> str:
    """A figure, with the limit of the output that it comes from."""
    worst = gate["max_error" if figure == "error" else "min_agreement"]
    limits = [out[f"{figure}_limit"] for out in gate["outputs"] if out.get(figure) == worst]
    return f"{shown} (limit {limits[0]})" if limits else shown


def _print_table(results: Sequence[Result]) -> None:
    rows = []
    for row in quality.filled([_cells(result) for result in results]):
        styles = {"status": _STYLES[row["status"]], "why": "dim"}
        rows.append({name: terminal.text(cell, styles.get(name, "")) for name, cell in row.items()})
    table = terminal.table(rows, _FIGURES)
    for column in table.columns:
        column.no_wrap = column.header in ("status", *_FIGURES)
    counts = collections.Counter[str](result.status for result in results)
    tally = ", ".join(f"{counts[status]} {status}" for status in _STYLES if counts[status])
    if path := next((result.path for result in results if result.path), None):
        tally += f", in {_nearby(path.rsplit('/', 2)[0])}"
    terminal.stdout().print(table, "", terminal.text(tally), sep="\n")


def _cells(result: Result) -> dict[str, str]:
    after = result.bytes if result.status != "held" else None
    before = result.source_bytes if after else None
    gate = result.notes.get("gate") or {}
    return {
        "export": result.name,
        "status": result.status,
        "version": "" if result.version is None else str(result.version),
        "source": figures.size(before) if before else "",
        "result": figures.size(after) if after else "",
        "ratio": f"{after / before:.2f}" if before and after else "",
        "error": figures.formatted(gate.get("max_error"), ".2g", ""),
        "agreement": figures.formatted(gate.get("min_agreement"), ".4g", ""),
        "why": _why(result),
    }


def _why(result: Result) -> str:
    """Beside a failure, the reason that the export ran would read as the reason that it failed."""
    if result.status == "failed":
        return "refused by a check" if result.cause == "refused" else ""
    return result.reason


def _nearby(path: str | None) -> str:
    with contextlib.suppress(ValueError):
        return str(Path(path or "").relative_to(Path.cwd()))
    return path or ""
