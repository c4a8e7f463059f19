"""The tables of metrics and slices, as the terminal and both reports show them."""

from export_pipeline.report import figures
from export_pipeline.report.figures import Json
from export_pipeline.transforms.gate.quality.catalogue import METRICS

Row = dict[str, str]

FIGURES = ("rows", "live", "source", "result", "change", "interval")
"""The columns that hold numbers."""

_VERDICTS = {False: "refused", None: "too few rows", True: "passed"}


def metric_rows(quality: Json) -> list[Row]:
    """A row for each metric. Its change is from the live version, or else from the source."""
    return filled([_cells(metric, one) for metric, one in quality.items()])


def slice_rows(slices: list[Json], briefly: bool = False) -> list[Row]:
    """Those that need attention come first. `briefly` gives one that passed a single metric."""
    rows = []
    for one in sorted(slices, key=lambda one: list(_VERDICTS).index(one["passed"])):
        where = {"slice": f"{one['column']} = {one['value']}", "rows": f"{one['rows']:,}"}
        metrics = [_cells(*pair) for pair in one["quality"].items()] or [_cells("", {})]
        verdict = {"verdict": _VERDICTS[one["passed"]]}
        shown = metrics[:1] if briefly and one["passed"] else metrics
        rows += [where | cells | verdict for cells in shown]
    return filled(rows)


def caption(result: Json) -> str:
    """Says what the columns `live` and `change` are of."""
    return f"the result against {result.get('baseline') or 'its source'}, with 95% intervals"


def _cells(metric: str, values: Json) -> Row:
    is_share = metric in METRICS and METRICS[metric].is_share
    form = ".4f" if is_share else ".4g"
    cells = {"metric": metric}
    cells |= {side: figures.formatted(values.get(side), form, "") for side in FIGURES[1:4]}
    against = "live" if cells["live"] else "source"
    change = values["result"] - values[against] if cells["result"] else None
    ends = values.get("intervals", {}).get(against, ())
    return cells | {
        "change": figures.formatted(change, f"+{form}", ""),
        "interval": " to ".join(figures.formatted(end, f"+{form}") for end in ends),
    }


def filled(rows: list[Row]) -> list[Row]:
    """Without the columns that no row fills."""
    used = {name for row in rows for name, cell in row.items() if cell}
    return [{name: cell for name, cell in row.items() if name in used} for row in rows]
