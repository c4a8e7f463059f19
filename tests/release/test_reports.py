"""Metrics and slices in both reports, as a renderer shows them."""

import html
import re

import pytest
from markdown_it import MarkdownIt

from export_pipeline.report.page import write_run_report

TEXT = "a|b *c* _d_ `e` [f](g) <img src=x> &amp; ~~h~~ @someone #1 https://example.com \\"
FIGURES = {"result": 0.75, "source": 0.76, "live": 0.9, "intervals": {"live": [-0.2, -0.1]}}
SLICE = {"column": "region", "value": TEXT, "rows": 30, "passed": False}
RESULT = {
    **{"name": TEXT, "status": "failed", "cause": "refused", "warnings": [TEXT]},
    "error": f"First\n\n</pre>\n# {TEXT}",
    "baseline": "the live version 4",
    "quality": {"accuracy": FIGURES},
    "slices": [SLICE | {"quality": {"accuracy": FIGURES}}],
}
OURS = {"h2", "h3", "p", "pre", "code", "table", "thead", "tbody", "tr", "th", "td"}


def rendered(results, file):
    write_run_report(results, file)
    text = file.read_text()
    return MarkdownIt("gfm-like", {"linkify": False}).render(text) if file.suffix == ".md" else text


@pytest.mark.parametrize("name", ["report.md", "report.html"])
def test_figures_stand_beside_the_live_versions(tmp_path, name):
    page = rendered([RESULT], tmp_path / name)
    rows = [
        [html.unescape(re.sub("<.*?>", "", cell)) for cell in re.findall("<td.*?>(.*?)</td>", row)]
        for row in page.split("<tr>")
    ]
    figures = ["accuracy", "0.9000", "0.7600", "0.7500", "-0.1500", "-0.2000 to -0.1000"]
    assert figures in rows
    assert [f"region = {TEXT}", "30", *figures, "refused"] in rows
    assert "against the live version 4" in page


def test_users_text_stays_text_in_markdown(tmp_path):
    page = rendered([RESULT], tmp_path / "report.md")
    assert set(re.findall(r"<(\w+)", page)) <= OURS
    assert html.unescape(page).count(TEXT) == 5
    assert "@someone" not in re.sub("(?s)<(code|pre)>.*?</\\1>", "", page)


def test_a_summary_of_many_exports_fits_in_a_comment(tmp_path):
    write_run_report([RESULT] * 500, file := tmp_path / "report.md")
    assert len(file.read_text()) < 65_536
    assert "500 failed" in file.read_text()


def with_handover(**signatures):
    handover = {"memory_bytes": 2_000_000, "signatures": signatures}
    return {"name": "m", "status": "checked", "figures": {"handover": handover}}


@pytest.mark.parametrize("name", ["report.md", "report.html"])
def test_the_hand_over(tmp_path, name):
    latency = {"ms": 1.5, "range": [1, 2]}
    tried = {"curl": f"curl {TEXT}", "answer": f"got {TEXT}", "varies": False, "latency": latency}
    result = with_handover(a=tried, b={"curl": None, "why_no_curl": f"no {TEXT}"})
    page = rendered([result], tmp_path / name)
    for words in ("2.0 MB", f"curl {TEXT}", f"got {TEXT}", "1.5 ms (1 to 2)", f"no {TEXT}"):
        assert words in html.unescape(page)
    assert "<img" not in page


def test_requests_are_never_cut_and_crowd_out_no_figures(tmp_path):
    results = [with_handover(a={"curl": "x" * 5000}, b={"curl": "y" * 3000})] * 30
    page = rendered([*results, results[0] | {"warnings": ["the last"]}], tmp_path / "report.md")
    assert "the last" in page
    assert "too long to post" in page
    assert set(re.findall("<pre>(.*)</pre>", page)) == {"y" * 3000}
    assert len((tmp_path / "report.md").read_text()) < 65_536
