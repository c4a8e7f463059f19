"""The titled tables and lists that `inspect` and `diff` print."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from rich.padding import Padding
from rich.text import Text

from export_pipeline.cli import terminal
from export_pipeline.report.figures import Json

Row = Mapping[str, str | Text]

_SCREENFUL = 40
_GAP = "  "


def literal(value: str, style: str = "") -> Text:
    """Text from a model. It cannot start a line of its own, and so cannot pose as ours."""
    return terminal.text(value.replace("\n", "\\n").replace("\t", "\\t"), style)


def line(text: Text | str = "") -> None:
    """Never broken by us, so that it can be copied."""
    terminal.stdout().print(text, soft_wrap=True)


def paragraph(text: Text) -> None:
    terminal.stdout().print(Padding(text, (0, 0, 0, len(_GAP)), expand=False))


def heading(title: str, note: str = "") -> None:
    line()
    line(Text.assemble(literal(title, "bold"), literal(note and _GAP + note, "dim")))


def sentences(title: str, items: Sequence[str]) -> None:
    if items:
        heading(title)
    for item in items:
        paragraph(literal(item))


def table(
    title: str, note: str, rows: Sequence[Row], right: Collection[str] = (), header: bool = True
) -> None:
    """Prints nothing without rows, and leaves out the columns that no row fills.

    Where the screen is too narrow, a long name takes a line of its own, as in `df`: rich's tables
    would fold it into a column of fragments.
    """
    if not rows:
        return
    heading(title, note)
    columns = [name for name in rows[0] if any(row.get(name) for row in rows)]
    grid = [[literal(name, "dim") for name in columns]] if header else []
    grid += [[_cell(row.get(name, "")) for name in columns] for row in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*grid, strict=True)]
    room = terminal.stdout().width - sum(widths[1:]) - len(_GAP) * len(widths)
    widths[0] = max(0, min(widths[0], room))
    for cells in grid:
        if cells[0].cell_len > widths[0]:
            line(Text(_GAP) + cells[0])
            cells[0] = Text()
        for cell, name, width in zip(cells, columns, widths, strict=True):
            cell.align("right" if name in right else "left", width)
        joined = Text(_GAP).join([Text(), *cells])
        joined.rstrip()
        line(joined)


def shortlist(
    items: Sequence[Json], importance: Callable[[Json], Any], everything: bool
) -> Sequence[Json]:
    """A screenful of the most important, in their own order. A pipe gets all, to search."""
    if everything or not terminal.stdout().is_terminal:
        return items
    ranked = sorted(range(len(items)), key=lambda n: importance(items[n]), reverse=True)
    return [items[n] for n in sorted(ranked[:_SCREENFUL])]


def say_left_out(count: int) -> None:
    if count:
        paragraph(literal(f"and {count:,} lesser ones, which --all lists", "dim"))


def _cell(value: str | Text) -> Text:
    return value if isinstance(value, Text) else literal(value)
