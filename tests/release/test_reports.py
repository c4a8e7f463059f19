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
