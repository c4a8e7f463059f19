"""A run's summary in Markdown, to post on a pull request."""

import itertools
import re
from collections.abc import Iterator, Sequence

from export_pipeline.isolation.printing import safe
from export_pipeline.report import figures, quality
from export_pipeline.report.file import MARKDOWN_MARK
from export_pipeline.report.summary import Export, Run

# GitHub takes comments of up to 65,536 characters.
_MOST_CHARACTERS, _MOST_ROWS, _LONGEST_TEXT = 60_000, 40, 4000
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$#@\n\r]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def summary_of(run: Run) -> str:
    tally = ", ".join(f"{count} {status}" for status, count in run.statuses.items())
    parts = [f"{MARKDOWN_MARK}\n## Export report: {tally}"]
    parts += _table([_overview(export) for export in run.exports], users=("export",))
    shown = [export for export in run.exports if export.result["status"] != "unchanged"]
    # Requests come last, so that they never crowd out another export's figures.
    sections = (("", _details), ("Try ", _handover))
    for (title, describe), export in itertools.product(sections, shown):
        if not (details := list(describe(export))):
            continue
        section = "\n\n".join([f"### {title}{_literal(export.result['name'])}", *details])
        if sum(map(len, parts)) + len(section) > _MOST_CHARACTERS:
            parts.append("The rest is left out for length. `--json` has it all.")
            break
        parts.append(section)
    return "\n\n".join(parts) + "\n"


def _overview(export: Export) -> quality.Row:
    result, plan, worst = export.result, export.section("plan"), export.worst_output
    is_sized = export.size_ratio and not result.get("error")
    sizes = (figures.size(result[name]) for name in ("source_bytes", "bytes") if is_sized)
    errors = (figures.number(worst[name]) for name in ("error", "error_limit") if worst)
    return {
        "export": result["name"],
        "status": "refused" if result.get("cause") == "refused" else result["status"],
        "version": "" if result.get("version") is None else str(result["version"]),
        "precision": plan.get("precision") or plan.get("source_precision") or "",
        "size": " → ".join(sizes),
        "error / limit": " / ".join(errors),
    }


def _details(export: Export) -> Iterator[str]:
    result = export.result
    if error := result.get("error"):
        yield _block(error)
    if kinds := {one["output"]: one["kind"] for one in export.outputs if "kind" in one}:
        judged = (f"{_literal(name)} as {kind}" for name, kind in list(kinds.items())[:_MOST_ROWS])
        yield f"Judged: {', '.join(judged)}."
    if chosen := export.section("images"):
        yield f"Images: {_escaped(figures.images(chosen))}."
    if rows := quality.metric_rows(export.section("quality")):
        yield f"Quality: {_escaped(quality.caption(result))}."
        yield from _table(rows)
    yield from _table(quality.slice_rows(result.get("slices", ()), briefly=True), users=("slice",))
    if notes := figures.notes(result.get("metadata", {}))[:_MOST_ROWS]:
        yield f"Metadata: {', '.join(map(_literal, notes))}"
    for warning in result.get("warnings", ()):
        yield f"Warning: {_literal(warning)}"


def _handover(export: Export) -> Iterator[str]:
    if not export.handover:
        return
    yield (
        f"It takes {figures.size(export.handover['memory_bytes'])} of memory after loading. These "
        "are made-up requests to a server on your machine, and the answers to expect."
    )
    for name, tried in list(export.handover["signatures"].items())[:_MOST_ROWS]:
        if not tried["curl"]:
            yield f"{_literal(name)}: {_literal(tried['why_no_curl'])}"
        elif len(tried["curl"]) > _LONGEST_TEXT:  # A part of a command is of no use.
            yield f"{_literal(name)}: its request is too long to post. `inspect` shows it."
        else:
            yield _block(tried["curl"])
            if tried.get("answer"):
                yield f"{_block(tried['answer'])}\n\n{figures.exchange_note(tried)}"


def _table(rows: Sequence[quality.Row], users: Sequence[str] = ()) -> Iterator[str]:
    """The columns `users` hold users' text."""
    if not rows:
        return
    lines = [list(rows[0]), ["--:" if name in quality.FIGURES else "---" for name in rows[0]]]
    lines += [
        [(_literal if name in users else _escaped)(cell) for name, cell in row.items()]
        for row in rows[:_MOST_ROWS]
    ]
    yield "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    if len(rows) > _MOST_ROWS:
        yield f"And {len(rows) - _MOST_ROWS:,} more, which `--json` lists."


def _block(text: str) -> str:
    return "<pre>" + "\n".join(map(_escaped, text[:_LONGEST_TEXT].split("\n"))) + "</pre>"


def _literal(text: str) -> str:
    """As code, in which no forge mentions a user or links an issue."""
    return f"<code>{_escaped(text[:_LONGEST_TEXT])}</code>"


def _escaped(text: str) -> str:
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", safe(text))
