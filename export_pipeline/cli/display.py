"""How `run` and `export` show themselves: live while they work, and their results at the end."""

import argparse
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from export_pipeline.cli import terminal
from export_pipeline.cli.summary import print_summary
from export_pipeline.isolation import debugging
from export_pipeline.plan.result import Result, Watcher

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


def add_shared_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry_run", action="store_true", help="say what would run, and why")
    parser.add_argument("--check", action="store_true", help="do everything but publish")
    parser.add_argument(
        "--force",
        action="store_true",
        help="also export what is unchanged, or held by a rollback; let --report replace any file",
    )
    parser.add_argument(
        "--report", metavar="FILE", help="write a page (.html), or a summary to post (.md)"
    )


def show(run: Callable[..., list[Result]], options: argparse.Namespace) -> int:
    """Calls `run(run_options, watcher)`, shows the results, and returns the exit code."""
    from export_pipeline.pipeline.run import write_report
    from export_pipeline.plan.job import RunOptions
    from export_pipeline.report.file import report_file

    report = report_file(options.report, options.force)
    run_options = RunOptions(options.force, options.dry_run, report, check=options.check)
    if terminal.stderr().is_terminal:
        with terminal.bars() as bars:
            results = run(run_options, _Bars(bars))
    else:
        results = run(run_options, _Lines())
    _print_results(results, as_json=options.json)
    try:
        write_report(results, report)
    except Exception as error:  # Told here, since stdout has had its one document.
        debugging.show_traceback(error)
        terminal.print_error(debugging.explain(error))
        return 1
    if report:
        terminal.stderr().print(terminal.text(f"report: {report}", "dim"), soft_wrap=True)
    return int(any(result.status == "failed" for result in results))


class _Lines(Watcher):
    """A line for each export that ends."""

    def planning(self, count: int) -> None:
        self._total, self._done = count, 0
        self._lock = threading.Lock()

    def finished(self, result: Result) -> None:
        with self._lock:
            self._done += 1
            if self._total > 1 and result.status in ("published", "checked", "failed"):
                line = f"{result.name}: {result.status} after {result.seconds:.1f} s"
                terminal.stderr().print(terminal.text(f"[{self._done}/{self._total}] {line}"))


class _Bars(Watcher):
    """A bar for the run, and one for each busy export."""

    def __init__(self, bars: "Progress") -> None:
        self._bars = bars
        self._busy: dict[str, tuple[str, TaskID]] = {}
        self._lock = threading.Lock()

    def planning(self, count: int) -> None:
        self._run = self._bars.add_task("exports", total=count, visible=count > 1)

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


def _print_results(results: Sequence[Result], *, as_json: bool) -> None:
    if as_json:
        terminal.print_json({"exports": [result.to_json() for result in results]})
    else:
        print_summary(results)
    for result in results:
        for warning in result.warnings:
            terminal.print_warning(f"{result.name}: {warning}")
    for result in results:
        if result.error:
            terminal.print_error(f"{result.name}: {result.error}")
