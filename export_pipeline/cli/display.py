"""How `run` and `export` show themselves: live while they work, and as a table at the end."""

import argparse
import collections
import contextlib
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from export_pipeline.cli import terminal
from export_pipeline.pipeline.results import Result
from export_pipeline.pipeline.watching import Watcher

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_STYLES = {
    "published": "green",
    "unchanged": "dim",
    "held": "yellow",
    "planned": "cyan",
    "failed": "bold red",
}


def add_shared_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry_run", action="store_true", help="say what would run, and why")
    parser.add_argument(
        "--force", action="store_true", help="also export what is unchanged, or held by a rollback"
    )
    parser.add_argument("--report", metavar="FILE.html", help="write a page about the results")


@contextlib.contextmanager
def live(total: int) -> Iterator[Watcher]:
    """On a terminal, a bar for the run and one for each busy export; elsewhere, lines."""
    if not terminal.stderr().is_terminal:
        yield _Lines(total)
        return
    with terminal.bars() as bars:
        yield _Bars(bars, total)


class _Lines(Watcher):
    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._lock = threading.Lock()

    def finished(self, result: Result) -> None:
        with self._lock:
            self._done += 1
            if result.status in ("published", "failed"):
                line = f"{result.name}: {result.status} after {result.seconds:.1f} s"
                terminal.stderr().print(terminal.text(f"[{self._done}/{self._total}] {line}"))


class _Bars(Watcher):
    def __init__(self, bars: "Progress", total: int) -> None:
        self._bars = bars
        self._run = bars.add_task("exports", total=total, visible=total > 1)
        self._busy: dict[str, tuple[str, TaskID]] = {}
        self._lock = threading.Lock()

    def doing(self, name: str, label: str, done: int = 0, total: int | None = None) -> None:
        with self._lock:
            if name not in self._busy or self._busy[name][0] != label:
                self._remove(name)
                task = self._bars.add_task(terminal.safe(f"{name}: {label}"), total=total)
                self._busy[name] = (label, task)
            self._bars.update(self._busy[name][1], completed=done, total=total)

    def finished(self, result: Result) -> None:
        with self._lock:
            self._remove(result.name)
            self._bars.advance(self._run)

    def _remove(self, name: str) -> None:
        if name in self._busy:
            self._bars.remove_task(self._busy.pop(name)[1])


def conclude(results: Sequence[Result], options: argparse.Namespace) -> int:
    """Shows the results, and returns the exit code."""
    if options.json:
        terminal.print_json({"exports": [result.to_json() for result in results]})
    else:
        _print_table(results)
    for result in results:
        for warning in result.warnings:
            terminal.print_warning(f"{result.name}: {warning}")
    for result in results:
        if result.error:
            terminal.print_error(f"{result.name}: {result.error}")
    return int(any(result.status == "failed" for result in results))


def _print_table(results: Sequence[Result]) -> None:
    """Columns that no result fills are left out."""
    rows = [_cells(result) for result in results]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    table = terminal.table(*columns, right=("source", "result", "ratio"))
    for row in rows:
        styles = {"status": _STYLES[row["status"]], "why": "dim"}
        table.add_row(*(terminal.text(row[name], styles.get(name, "")) for name in columns))
    terminal.stdout().print(table)
    if len(results) > 1:
        counts = collections.Counter(result.status for result in results)
        tally = ", ".join(f"{counts[status]} {status}" for status in _STYLES if counts[status])
        terminal.stdout().print(f"\n{tally}")


def _cells(result: Result) -> dict[str, str]:
    before, after = result.source_bytes, result.bytes
    return {
        "export": result.name,
        "status": result.status,
        "version": _nearby(result.path) if result.path else "",
        "source": terminal.size(before) if before and after else "",
        "result": terminal.size(after) if after else "",
        "ratio": f"{after / before:.2f}" if before and after else "",
        "gate": _gate(result) if result.status == "published" else "",
        "why": result.reason,
    }


def _gate(result: Result) -> str:
    gate = result.notes.get("gate") or {}
    figures = []
    if gate.get("max_error") is not None:
        figures.append(f"error {gate['max_error']:.2g}")
    if gate.get("min_agreement") is not None:
        figures.append(f"agreement {gate['min_agreement']:.4g}")
    if accuracy := gate.get("accuracy"):
        figures.append(f"accuracy {accuracy['source']:.4g} -> {accuracy['result']:.4g}")
    if not figures:
        return {"none": "not run", "load": "loads"}.get(gate.get("mode", "none"), "passed")
    rows = "generated rows" if gate["inputs"] == "generated" else "rows"
    return f"{', '.join(figures)} on {gate['rows']} {rows}"


def _nearby(path: str) -> str:
    with contextlib.suppress(ValueError):
        return str(Path(path).relative_to(Path.cwd()))
    return path
