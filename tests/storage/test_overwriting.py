import pytest

from export_pipeline import storage
from export_pipeline.predict.earlier import holds_answers
from export_pipeline.report.file import MARKDOWN_MARK, report_file
from export_pipeline.report.page import write_run_report
from export_pipeline.transforms.errors import UsageError


def test_only_what_is_absent_empty_or_recognised_may_be_replaced(anywhere):
    def check(name):
        storage.refuse_overwriting(f"{anywhere}/{name}", "ours", lambda f: f.read_text() == "ours")

    for name, content in {"empty": b"", "old": b"ours", "absent.bak": b"x", "rows": b"x"}.items():
        storage.write_bytes(f"{anywhere}/{name}", content)
    for name in ("absent", "empty", "old"):
        check(name)
    with pytest.raises(UsageError, match=r"rows exists, and does not hold ours.*--force"):
        check("rows")


def test_a_report_replaces_an_earlier_report_and_no_other_page(tmp_path):
    write_run_report([], page := tmp_path / "page.html")
    (summary := tmp_path / "summary.md").write_text(f"{MARKDOWN_MARK}\nAll is well.")
    (index := tmp_path / "index.html").write_text("<!DOCTYPE html><p>On export-pipeline</p>")

    assert [report_file(file, force=False) for file in (page, summary)] == [page, summary]
    with pytest.raises(UsageError, match="does not hold an earlier report"):
        report_file(index, force=False)
    assert report_file(index, force=True) == index


@pytest.mark.parametrize(
    ("name", "content", "is_answers"),
    [
        ("a.jsonl", '{"y": [1]}\n{"error": "no", "line": 2}\n', True),
        ("a.out", '{"error": "no", "line": 1}\n', True),
        ("a.csv", "id,y_0,y_1\n7,1,2\n", True),
        ("a.csv", "x\n2\n", False),
        ("a.csv", "id\n2\n", False),
        ("a.jsonl", '{"x": 1, "y": 2}\n', False),
        ("a.jsonl", '{"y": 2, "remark": "checked"}\n', False),
        ("a.txt", "y\n", False),
    ],
)
def test_answers_are_told_from_rows_and_from_annotated_answers(tmp_path, name, content, is_answers):
    (file := tmp_path / name).write_text(content)

    assert holds_answers(file, inputs=["x"], outputs=["y"], kept=["id", "x"]) == is_answers
