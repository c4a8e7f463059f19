"""How `diff` looks in a terminal."""

import collections
import math

from rich.text import Text

from export_pipeline.cli import sections
from export_pipeline.cli.sections import Row, line, literal, table
from export_pipeline.report import figures
from export_pipeline.report.figures import Json, counted, number, percent, tensor_change

_SIDES = ("A", "B")


def print_difference(diff: Json, everything: bool) -> None:
    for side in _SIDES:
        line(Text.assemble((f"{side}  ", "dim"), literal(diff[side.lower()], "bold")))
    table("Signatures", "", list(map(_signature, diff["signatures"])), header=False)
    _weights(diff, everything)
    table("Assets", "", list(map(_asset, diff["assets"])), _SIDES)
    sections.sentences("Graph", diff["graph"])
    ops = [{"op": op["op"], "A": str(op["a"]), "B": str(op["b"])} for op in diff["ops"]]
    table("Ops", "", ops, _SIDES)
    if diff["outputs"]:
        _outputs(diff["outputs"])
    line()
    if parts := ", ".join(diff["not_compared"]):
        line(literal(f"Not compared, since the two files do not both hold them: {parts}.", "dim"))
    line(_verdict(diff))


def _verdict(diff: Json) -> Text:
    if diff["same"]:
        return literal(f"The same, in {counted(diff['compared'], 'tensor')}.", "green")
    if diff["breaking"]:
        return literal("Different, and B would break the clients of A.", "bold red")
    if diff["only_dead_weight"]:
        return literal("Different, but only in optimizer state and other dead weight.", "yellow")
    return literal("Different.", "yellow")


def _signature(change: Json) -> Row:
    warning = literal("breaks clients" if change["breaking"] else "", "bold red")
    return {"signature": change["signature"], "change": change["change"], "warning": warning}


def _weights(diff: Json, everything: bool) -> None:
    def importance(weight: Json) -> tuple[bool, float]:
        change = weight["relative_change"]
        return weight["role"] == "weight", math.inf if change is None else change

    weights = [w for w in diff["weights"] if everything or w["role"] != "optimizer"]
    shown = sections.shortlist(weights, importance, everything)
    counts = (f"{len(diff[kind])} {kind}" for kind in ("changed", "added", "removed") if diff[kind])
    note = ", ".join([*counts, f"{diff['compared']} compared"])
    table("Weights", note, list(map(_weight, shown)), ("values changed", "largest", "relative"))
    sections.say_left_out(len(weights) - len(shown))
    state = [w["change"] for w in diff["weights"] if w["role"] == "optimizer" and not everything]
    if kinds := collections.Counter(c if c in ("added", "removed") else "changed" for c in state):
        tally = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        sections.heading("Optimizer state", f"{tally}; --all lists them")


def _weight(weight: Json) -> Row:
    changed = weight["changed_values"]
    return {
        "name": literal(weight["name"], "" if weight["role"] == "weight" else "dim"),
        "change": tensor_change(weight),
        "values changed": percent(changed / weight["a"]["count"]) if changed else "",
        "largest": number(weight["max_change"]) if changed else "",
        "relative": number(weight["relative_change"]) if changed else "",
    }


def _asset(asset: Json) -> Row:
    sizes = {side: asset[f"{side.lower()}_bytes"] for side in _SIDES}
    shown = {side: "" if size is None else figures.size(size) for side, size in sizes.items()}
    return {"file": asset["name"], "change": asset["change"], **shown}


def _outputs(outputs: Json) -> None:
    rows = [
        {
            "signature": figure["signature"],
            "output": literal(figure["output"], "" if figure["same"] else "yellow"),
            "error": number(figure["error"]),
            "agreement": percent(figure["agreement"]),
        }
        for figure in outputs["figures"]
    ]
    table("Outputs", f"on {counted(outputs['rows'], 'row')}", rows, ("error", "agreement"))
    if accuracy := outputs["accuracy"]:
        before, after = (percent(accuracy[side], 2) for side in ("source", "result"))
        sections.paragraph(literal(f"Accuracy was {before}, and is {after}."))
    sections.sentences("Outputs that do not compare", outputs["failures"])
