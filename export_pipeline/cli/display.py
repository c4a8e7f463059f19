"""How `run` and `export` show themselves: live while they work, and their results at the end."""

import argparse
import contextlib
import threading
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from export_pipeline.cli import terminal
from export_pipeline.cli.summary import print_summary
from export_pipeline.isolation import debugging
from export_pipeline.pipeline.watcher import Watcher
from export_pipeline.plan.result import Result

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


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
            if self._total > 1 and result.status in ("published", "failed"):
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

    def waiting(self, name: str) -> None:
        with self._lock:
            self._remove(name)

    def finished(self, result: Result) -> None:
        with self._lock:
            self._remove(result.name)
            self._bars.advance(self._run)

    def _remove(self, name: str) -> None:
        if name in self._busy:
            self._bars.remove_task(self._busy.pop(name)[1])


def conclude(results: Sequence[Result], options: argparse.Namespace, report: Path | None) -> int:
    """Shows the results, writes the report, and returns the exit code."""
    if options.json:
        terminal.print_json({"exports": [result.to_json() for result in results]})
    else:
        print_summary(results)
    for result in results:
        for warning in result.warnings:
            terminal.print_warning(f"{result.name}: {warning}")
    for result in results:
        if result.error:
            terminal.print_error(f"{result.name}: {result.error}")
    reported = report is None or _write_report(results, report)
    return int(not reported or any(result.status == "failed" for result in results))


def _write_report(results: Sequence[Result], file: Path) -> bool:
    """Tells of a failure itself, since stdout has had its one document."""
    from export_pipeline.pipeline.arguments import write_report

    try:
        write_report(results, file)
    except Exception as error:
        if debugging.enabled():
            traceback.print_exc()
        terminal.print_error(debugging.explain(error))
        return False
    terminal.stderr().print(terminal.text(f"report: {file}", "dim"), soft_wrap=True)
    return True
