"""How `inspect` and `diff` look in a terminal."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rich.padding import Padding
from rich.text import Text

from export_pipeline.cli import terminal
from export_pipeline.report.figures import counted, number, percent, shape, tensor_change

Json = Mapping[str, Any]
Row = Mapping[str, str | Text]

_MOST_TENSORS = 40
_FIGURES = ("size", "min", "max", "mean", "variance", "zeros", "non-finite", "outside fp16")
_RIGHT = (*_FIGURES, "values changed", "largest", "relative", "A", "B", "error", "agreement")
_DEAD = {"optimizer": "Optimizer state", "unused": "Never read by serving"}


def print_inspection(model: Json, everything: bool, only_tensors: bool) -> None:
    written = f"written by {model['written_by']}" if model["written_by"] else None
    facts = filter(None, (model["format"], written, terminal.size(model["bytes"])))
    _line(_name(model["path"], "bold"))
    _line(terminal.text(", ".join(facts), "dim"))
    if only_tensors:
        _tensors("Tensors", model["variables"], everything)
        return
    _servability(model)
    for name, signature in model["signatures"].items():
        _signature(name, signature)
    _tensors("Weights", [v for v in model["variables"] if v["role"] == "weight"], everything)
    _tensors("Constants", model["constants"], everything)
    for role, title in _DEAD.items():
        _dead_weight(title, [v for v in model["variables"] if v["role"] == role], everything)
    _table("Tables", "", list(map(_lookup_table, model["tables"])))
    _table("Assets", "", [{"file": a["name"], "size": _size(a["bytes"])} for a in model["assets"]])
    _tally("Layers" if model["kind"] == "keras" else "Ops", model["ops"])
    _tally("Pinned to devices", model["devices"])
    _sizes(model)


def print_difference(diff: Json, everything: bool) -> None:
    for side in "ab":
        _line(Text.assemble((f"{side.upper()}  ", "dim"), _name(diff[side], "bold")))
    _table("Signatures", "", list(map(_signature_change, diff["signatures"])))
    _weight_changes(diff, everything)
    _table("Assets", "", list(map(_asset_change, diff["assets"])))
    _sentences("Graph", diff["graph"])
    _table("Ops", "", [{"op": o["op"], "A": str(o["a"]), "B": str(o["b"])} for o in diff["ops"]])
    if outputs := diff["outputs"]:
        _outputs(outputs)
    _line("")
    if diff["not_compared"]:
        parts = ", ".join(diff["not_compared"])
        _line(
            terminal.text(
                f"Not compared, since the two files do not both hold them: {parts}.", "dim"
            )
        )
    if diff["same"]:
        _line(terminal.text(f"The same, in all {counted(diff['compared'], 'tensor')}.", "green"))
    elif diff["breaking"]:
        _line(terminal.text("Different, and B would break the clients of A.", "bold red"))
    else:
        _line(terminal.text("Different.", "yellow"))


def _servability(model: Json) -> None:
    _line("")
    if model["servable"]:
        _line(terminal.text("TensorFlow Serving can run it.", "green"))
        return
    _line(terminal.text("TensorFlow Serving cannot run it as it is.", "bold red"))
    for problem in model["problems"]:
        _indented(_name(problem))


def _signature(name: str, signature: Json) -> None:
    rows = [
        {
            "side": terminal.text(side.removesuffix("puts"), "dim"),
            "name": key,
            "dtype": port["dtype"] or "",
            "shape": shape(port["shape"]) if port["dtype"] else "",
        }
        for side in ("inputs", "outputs")
        for key, port in signature[side].items()
    ]
    _table(f"Signature {name}", signature["method"], rows, header=False)
    if signature["curl"]:  # On one unbroken line, so that it can be pasted.
        _line(terminal.text(f"  {signature['curl']}", "cyan"))
    else:
        _indented(terminal.text(signature["why_no_curl"], "dim"))


def _tensors(title: str, tensors: Sequence[Json], everything: bool) -> None:
    def importance(tensor: Json) -> tuple[bool, int]:
        return bool(tensor["non_finite"] or tensor["too_large_for_float16"]), tensor["bytes"]

    shown, rows = _shortlist(tensors, importance, everything), []
    for tensor in shown:
        dtype, stored = tensor["dtype"], tensor["stored_dtype"]
        known = {"name": tensor["name"], "shape": shape(tensor["shape"])}
        known |= {"dtype": dtype if dtype == stored else f"{dtype} as {stored}"}
        rows.append({**known, "size": terminal.size(tensor["bytes"]), **_figures(tensor)})
        for name, figures in tensor.get("regions", {}).items():
            region = {
                "name": _name(f"  {name}", "cyan"),
                "shape": counted(figures["count"], "value"),
            }
            rows.append(region | _figures(figures))
    _table(title, _totals(tensors), rows)
    _left_out(len(tensors) - len(shown))


def _figures(figures: Json) -> dict[str, Any]:
    def share(name: str, style: str = "") -> Text:
        return terminal.text(percent(figures[name]) if figures[name] else "", style)

    return {name: number(figures[name]) for name in ("min", "max", "mean", "variance")} | {
        "zeros": share("zeros"),
        "non-finite": share("non_finite", "bold red"),
        "outside fp16": share(
            "outside_float16", "yellow" if figures["too_large_for_float16"] else ""
        ),
    }


def _dead_weight(title: str, tensors: Sequence[Json], everything: bool) -> None:
    if everything:
        _tensors(title, tensors, everything)
    elif tensors:
        _heading(title, f"{_totals(tensors)}, which an export drops; --all lists them")


def _lookup_table(table: Json) -> Row:
    inline = f"{table['entries']:,} entries in the graph" if table["entries"] else ""
    return {
        "name": table["name"],
        "maps": f"{table['key_dtype']} to {table['value_dtype']}",
        "filled from": "the checkpoint (mutable)" if table["mutable"] else table["asset"] or inline,
    }


def _sizes(model: Json) -> None:
    now = sum(tensor["bytes"] for tensor in (*model["variables"], *model["constants"]))
    rows = [
        {"precision": name, "size": terminal.size(size), "share": f"{size / now:4.0%}"}
        for name, size in model["sizes"].items()
        if now and size
    ]
    how = "" if model["sizes_from"] == "plan" else ", estimated from their shapes"
    _table(
        "Size by precision", f"of the tensors, now {terminal.size(now)}{how}", rows, header=False
    )


def _signature_change(change: Json) -> Row:
    warning = terminal.text("breaks clients" if change["breaking"] else "", "bold red")
    return {"signature": change["signature"], "change": change["change"], "": warning}


def _weight_changes(diff: Json, everything: bool) -> None:
    def importance(weight: Json) -> float:
        return weight["relative_change"] or float(weight["change"] != "storage") * 1e30

    weights = [w for w in diff["weights"] if everything or w["role"] != "optimizer"]
    shown = _shortlist(weights, importance, everything)
    rows = [
        {
            "name": weight["name"],
            "change": tensor_change(weight),
            "values changed": percent(weight["changed_values"] / weight["a"]["count"])
            if weight["changed_values"]
            else "",
            "largest": number(weight["max_change"]) if weight["max_change"] else "",
            "relative": number(weight["relative_change"]) if weight["relative_change"] else "",
        }
        for weight in shown
    ]
    counts = (f"{len(diff[kind])} {kind}" for kind in ("changed", "added", "removed") if diff[kind])
    _table("Weights", ", ".join([*counts, f"{diff['compared']} tensors compared"]), rows)
    _left_out(len(weights) - len(shown))
    state = [w["change"] for w in diff["weights"] if w["role"] == "optimizer" and not everything]
    if kinds := collections.Counter(c if c in ("added", "removed") else "changed" for c in state):
        tally = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        _heading("Optimizer state", f"{tally}; --all lists them")


def _asset_change(asset: Json) -> Row:
    sizes = {side.upper(): _size(asset[f"{side}_bytes"]) for side in "ab"}
    return {"file": asset["name"], "change": asset["change"], **sizes}


def _outputs(outputs: Json) -> None:
    rows = [
        {
            "signature": figure["signature"],
            "output": figure["output"],
            "error": terminal.text(number(figure["error"]), "" if figure["same"] else "yellow"),
            "agreement": percent(figure["agreement"]),
        }
        for figure in outputs["figures"]
    ]
    if rows:
        _table("Outputs", f"on {counted(outputs['rows'], 'row')}", rows)
    if accuracy := outputs["accuracy"]:
        before, after = (percent(accuracy[side], 2) for side in ("source", "result"))
        _indented(terminal.text(f"Accuracy was {before}, and is {after}."))
    _sentences("Outputs that do not compare", outputs["failures"])


def _shortlist(
    items: Sequence[Json], importance: Callable[[Json], Any], everything: bool
) -> list[Json]:
    """A screenful of the most important, in their own order. A pipe gets all, to search."""
    if everything or not terminal.stdout().is_terminal:
        return list(items)
    ranked = sorted(range(len(items)), key=lambda n: importance(items[n]), reverse=True)
    return [items[n] for n in sorted(ranked[:_MOST_TENSORS])]


def _table(title: str, note: str, rows: Sequence[Row], header: bool = True) -> None:
    """Prints nothing without rows, and leaves out the columns that no row fills."""
    if not rows:
        return
    _heading(title, note)
    columns = [name for name in rows[0] if any(row.get(name) for row in rows)]
    table = terminal.table(*columns, right=_RIGHT)
    table.show_header = header
    for row in rows:
        cells = (row.get(name, "") for name in columns)
        table.add_row(*(cell if isinstance(cell, Text) else _name(cell) for cell in cells))
    _indented(table)


def _tally(title: str, counts: Mapping[str, int]) -> None:
    if counts:
        _heading(title, f"{sum(counts.values()):,} in all")
        # A name and its count stay on one line.
        parts = (Text.assemble(_name(name), (f"×{count}", "dim")) for name, count in counts.items())
        _indented(Text("  ").join(parts))


def _sentences(title: str, sentences: Iterable[str]) -> None:
    for position, sentence in enumerate(sentences):
        if not position:
            _heading(title, "")
        _indented(_name(sentence))


def _totals(tensors: Sequence[Json]) -> str:
    values, size = (sum(tensor[figure] for tensor in tensors) for figure in ("count", "bytes"))
    return f"{counted(len(tensors), 'tensor')}, {counted(values, 'value')}, {terminal.size(size)}"


def _left_out(count: int) -> None:
    if count:
        _indented(terminal.text(f"and {count:,} lesser ones, which --all lists", "dim"))


def _size(count: int | None) -> str:
    return "missing" if count is None else terminal.size(count)


def _name(text: str, style: str = "") -> Text:
    """Text from a model. It cannot start a line of its own, and so cannot pose as ours."""
    return terminal.text(text.replace("\n", "\\n").replace("\t", "\\t"), style)


def _heading(title: str, note: str) -> None:
    _line("")
    _line(Text.assemble(_name(title, "bold"), _name(f"  {note}" if note else "", "dim")))


def _line(text: Text | str) -> None:
    terminal.stdout().print(text, soft_wrap=True)


def _indented(content: Any) -> None:
    terminal.stdout().print(Padding(content, (0, 0, 0, 2), expand=False))
