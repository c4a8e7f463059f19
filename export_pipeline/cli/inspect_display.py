"""How `inspect` looks in a terminal."""

from collections.abc import Mapping, Sequence

from rich.text import Text

from export_pipeline.cli import sections
from export_pipeline.cli.sections import Row, line, literal, paragraph, table
from export_pipeline.report import figures
from export_pipeline.report.figures import Json, counted, number, percent
from export_pipeline.transforms.shapes import shape_text

_FIGURES = ("size", "min", "max", "mean", "variance", "zeros", "non-finite", "outside fp16")
_DEAD = {"optimizer": "Optimizer state", "unused": "Other dead weight"}


def print_inspection(model: Json, everything: bool, only_tensors: bool) -> None:
    written = model["written_by"] and f"written by {model['written_by']}"
    facts = filter(None, (model["format"], written, figures.size(model["bytes"])))
    line(literal(model["path"], "bold"))
    line(literal(", ".join(facts), "dim"))
    if only_tensors:
        _tensors("Tensors", model["variables"], everything)
        return
    for note in figures.notes(model["metadata"]):
        line(literal(note))
    _servability(model)
    for name, signature in model["signatures"].items():
        _signature(name, signature)
    _tensors("Weights", [v for v in model["variables"] if v["role"] == "weight"], everything)
    _tensors("Constants", model["constants"], everything)
    for role, title in _DEAD.items():
        _dead_weight(title, [v for v in model["variables"] if v["role"] == role], everything)
    table("Tables", "", list(map(_lookup_table, model["tables"])))
    table("Assets", "", list(map(_asset, model["assets"])), ["size"], header=False)
    _tally("Layers" if model["kind"] == "keras" else "Ops", model["ops"])
    pins = [{"device": name, "ops": counted(n, "op")} for name, n in model["devices"].items()]
    table("Device pins", "", pins, ["ops"], header=False)
    _sizes(model)


def _servability(model: Json) -> None:
    line()
    if model["servable"]:
        line(literal("TensorFlow Serving can run it.", "green"))
    else:
        line(literal("TensorFlow Serving cannot run it as it is.", "bold red"))
    for problem in model["problems"]:
        paragraph(literal(problem))
    if builds := model["server_builds"]:
        paragraph(literal(builds["summary"]))
    if model["memory_bytes"] is not None:
        line(f"Memory after loading: {figures.size(model['memory_bytes'])}")
    elif model["signatures"] and (why := model.get("why_not_loaded")):
        line(literal(f"Not loaded, so the requests below are untried. {why}", "dim"))


def _signature(name: str, signature: Json) -> None:
    rows = [
        {
            "side": literal(side.removesuffix("puts"), "dim"),
            "name": key,
            "dtype": port["dtype"] or "",
            "shape": shape_text(port["shape"]) if port["dtype"] else "",
        }
        for side in ("inputs", "outputs")
        for key, port in signature[side].items()
    ]
    table(f"Signature {name}", signature["method"], rows, header=False)
    if signature["curl"]:
        line(literal(f"  {signature['curl']}", "cyan"))
    else:
        paragraph(literal(signature["why_no_curl"], "dim"))
    if signature["answer"]:
        line(literal(f"  {signature['answer']}"))
        paragraph(literal(figures.exchange_note(signature), "dim"))


def _tensors(title: str, tensors: Sequence[Json], everything: bool) -> None:
    def importance(tensor: Json) -> tuple[bool, int]:
        return bool(tensor["non_finite"] or tensor["too_large_for_float16"]), tensor["bytes"]

    shown = sections.shortlist(tensors, importance, everything)
    table(title, _totals(tensors), [row for tensor in shown for row in _rows(tensor)], _FIGURES)
    sections.say_left_out(len(tensors) - len(shown))


def _rows(tensor: Json) -> list[Row]:
    """One for the tensor, and one for each of its regions."""
    dtype, stored = tensor["dtype"], tensor["stored_dtype"]
    whole = {
        "name": tensor["name"],
        "shape": shape_text(tensor["shape"]),
        "dtype": dtype if dtype == stored else f"{dtype} as {stored}",
        "size": figures.size(tensor["bytes"]),
    }
    rows: list[Row] = [whole | _figures(tensor)]
    for name, part in tensor.get("regions", {}).items():
        count = counted(part["count"], "value")
        rows.append({"name": literal(f"  {name}", "cyan"), "shape": count, **_figures(part)})
    return rows


def _figures(part: Json) -> dict[str, Text]:
    def share(name: str, style: str = "") -> Text:
        return literal(percent(part[name]) if part[name] else "", style)

    overflows = part["too_large_for_float16"]
    return {name: literal(number(part[name])) for name in ("min", "max", "mean", "variance")} | {
        "zeros": share("zeros"),
        "non-finite": share("non_finite", "bold red"),
        "outside fp16": share("outside_float16", "yellow" if overflows else ""),
    }


def _dead_weight(title: str, tensors: Sequence[Json], everything: bool) -> None:
    if everything:
        _tensors(title, tensors, everything)
    elif tensors:
        sections.heading(title, f"{_totals(tensors)}; --all lists them")


def _totals(tensors: Sequence[Json]) -> str:
    values, size = (sum(tensor[figure] for tensor in tensors) for figure in ("count", "bytes"))
    return f"{counted(len(tensors), 'tensor')}, {counted(values, 'value')}, {figures.size(size)}"


def _lookup_table(found: Json) -> Row:
    inline = f"{counted(found['entries'], 'key')} in the graph" if found["entries"] else ""
    return {
        "name": found["name"],
        "maps": f"{found['key_dtype']} to {found['value_dtype']}",
        "filled from": "the checkpoint (mutable)" if found["mutable"] else found["asset"] or inline,
    }


def _asset(asset: Json) -> Row:
    size = literal("missing", "red") if asset["bytes"] is None else figures.size(asset["bytes"])
    return {"file": asset["name"], "size": size}


def _tally(title: str, counts: Mapping[str, int]) -> None:
    if counts:
        sections.heading(title, f"{sum(counts.values()):,} in all")
        parts = (Text.assemble(literal(name), (f"×{n}", "dim")) for name, n in counts.items())
        paragraph(Text("  ").join(parts))


def _sizes(model: Json) -> None:
    now = sum(tensor["bytes"] for tensor in (*model["variables"], *model["constants"]))
    rows = [
        {"precision": name, "size": figures.size(size), "share": f"{size / now:.0%}"}
        for name, size in model["sizes"].items()
        if now and size
    ]
    how = "" if model["sizes_from"] == "plan" else ", estimated from their shapes"
    note = f"of the tensors, now {figures.size(now)}{how}"
    table("Size by precision", note, rows, ["size", "share"], header=False)
