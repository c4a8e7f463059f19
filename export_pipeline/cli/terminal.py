"""What commands print: results on stdout, and everything else on stderr.

The consoles read no markup, so style text with `text(value, style)`, never with `[bold]`.
"""

import contextlib
import functools
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from export_pipeline.isolation.printing import safe as safe
from export_pipeline.transforms import strict_json
from export_pipeline.transforms.progress import listening

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress
    from rich.table import Table
    from rich.text import Text

_UNLIMITED_WIDTH = 10_000


@functools.cache
def stdout() -> "Console":
    """The console for a command's result."""
    return _console(stderr=False)


@functools.cache
def stderr() -> "Console":
    """The console for progress, warnings and errors."""
    return _console(stderr=True)


def _console(*, stderr: bool) -> "Console":
    from rich.console import Console

    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:  # Logs and pipes get whole lines, which can be searched.
        console.width = _UNLIMITED_WIDTH
    return console


def text(value: object, style: str = "") -> "Text":
    """Any value as styled text that can neither be read as markup nor drive the terminal."""
    from rich.text import Text

    return Text(safe(value), style=style)


def table(rows: Sequence[Mapping[str, object]], right: Collection[str]) -> "Table":
    """A table in the house style. The columns named in `right` hold figures."""
    from rich.table import Table
    from rich.text import Text

    made = Table(box=None, pad_edge=False, header_style="dim")
    for name in rows[0]:
        made.add_column(name, justify="right" if name in right else "left", overflow="fold")
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row.values()))
    return made


def print_error(message: object) -> None:
    _print_labelled("error", "bold red", message)


def print_warning(message: object) -> None:
    _print_labelled("warning", "yellow", message)


def _print_labelled(label: str, style: str, message: object) -> None:
    if sys.stderr.isatty():
        stderr().print(text(f"{label}:", style), text(message), soft_wrap=True)
    else:
        print(f"{label}: {safe(message)}", file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    """Puts one document on stdout. NaN and infinity, which JSON lacks, become null."""
    print(strict_json.dumps(document, indent=2), flush=True)


def bars() -> "Progress":
    """A live display on stderr that leaves nothing behind. Off a terminal it shows nothing."""
    from rich import progress

    return progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=stderr(),
        transient=True,
        redirect_stdout=False,
        disable=not stderr().is_terminal,
    )


@contextlib.contextmanager
def progress(label: str) -> Iterator[None]:
    """Shows a spinner, and a bar for each `Progress` of this thread and of its children."""
    if not sys.stderr.isatty():
        yield
        return
    with bars() as display:
        task = display.add_task(safe(label), total=None)

        def show(doing: str, done: int, total: int) -> None:
            display.update(task, description=safe(doing), completed=done, total=total)

        with listening(show):
            yield
