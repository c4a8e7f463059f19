"""CSV and JSON as people save them."""

import csv
import gzip
import io
import json
import math
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from export_pipeline.transforms.samples.feeds import read_batches
from export_pipeline.transforms.samples.formats import open_table
from tests.samples.support import read, refusal, saved, spec

INPUTS = {"town": spec(object, None), "mass_g": spec("f4", None), "n": spec("i8", None)}
WANTED = {
    "town": ["Orléans".encode(), b"Le Mans", b"Pau"],
    "mass_g": [1250.5, -0.25, 3.0],
    "n": [1200, 7, 3],
    "label": [1, 0, 1],
}
CSV = "town,mass_g,n,y\nOrléans,1250.5,1200,1\nLe Mans,-0.25,7,0\nPau,3,3,1\n"
GERMAN = CSV.replace(",", ";").replace(".", ",")
COLUMNS = {
    "town": ["Orléans", "Le Mans", "Pau"],
    "mass_g": WANTED["mass_g"],
    "n": WANTED["n"],
    "y": [1, 0, 1],
}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
X = {"x": spec("f4", None)}

FORMS = {
    "clean.csv": CSV,
    "mark.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-unmarked.csv": CSV.encode("utf-16-le"),
    "windows.csv": CSV.encode("cp1252"),
    "semicolons.csv": GERMAN,
    "grouped.csv": GERMAN.replace("1250,5;1200", "1.250,5;1.200"),
    "grouped-us.csv": CSV.replace("1250.5,1200", '"1,250.5","1,200"'),
    "tabs.CSV": CSV.replace(",", "\t"),
    "unicode.txt": CSV.replace(",", "\t").encode("utf-16"),
    "stated.csv": "sep=|\n" + CSV.replace(",", "|"),
    "title.csv": "Towns, weighed\n\n" + CSV,
    "padded-title.csv": "Towns;;;\nExported 2024;;;\n;;;\n" + GERMAN,
    "blank-rows.csv": "\n" + CSV.replace("\n", "\n\n,,,\n"),
    "spaces.csv": CSV.replace(",", " , "),
    "quoted.csv": "".join(f'"{line}"\n'.replace(",", '" , "') for line in CSV.splitlines()),
    "case.csv": CSV.replace("town,mass_g,n,y", "Town,Mass G,N,Y"),
    "index.csv": "".join(f"{n or ''},{line},\n" for n, line in enumerate(CSV.splitlines())),
    "joined.csv": CSV.replace("Pau", "\ufefftown,mass_g,n,y\nPau"),
    "total.csv": CSV + "Total,1253.25,1210,2\n",
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "clean.jsonl": LINES,
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "text-numbers.jsonl": LINES.replace("1200", '"1200"').replace('"y": 0', '"y": "0"'),
    "indented.jsonl": json.dumps(ROWS, indent=2),
    "lines.json": LINES,
    "rows.json": json.dumps(ROWS),
    "columns.json": json.dumps(COLUMNS),
    "instances.json": json.dumps({"signature_name": "s", "instances": ROWS}),
    "inputs.json": json.dumps({"signature_name": "s", "inputs": COLUMNS}),
    "b64.json": json.dumps({"instances": ROWS}).replace('"Pau"', '{"b64": "UGF1"}'),
    "pandas.json": json.dumps({name: dict(enumerate(values)) for name, values in COLUMNS.items()}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_rows(tmp_path, name):
    assert read(saved(tmp_path, name, FORMS[name]), INPUTS, "y") == WANTED


@pytest.mark.parametrize("name", [name for name in FORMS if name.endswith(".csv")])
def test_the_header_is_found_without_knowing_the_names(tmp_path, name):
    table = open_table(saved(tmp_path, name, FORMS[name]))

    assert [column.lower().replace(" ", "_") for column in table.columns] == list(COLUMNS)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", 'x,z\n"1,234",1\n', "line 2: the input 'x' is float32 [?]: '1,234' is ambiguous"),
        (
            "a.csv",
            "x;z\n0,5;1\n1.234;2\n",
            "line 3: the input 'x' is float32 [?]: '1.234' is ambiguous",
        ),
        (
            "a.csv",
            "x,z\n1,1\n\nsome,2\n",
            "line 4: the input 'x' is float32 [?]: 'some' is not a number",
        ),
        ("a.csv", "x,z\n1,1\n2,5,1\n", "line 3: the header has 2 cells, and this line 3"),
        ("a.csv", 'x,z\n1,"a\n2,b\n', "line 2: a quote opens here and never closes"),
        ("a.csv", "x,x\n1,2\n", "2 columns called 'x'"),
        ("a.csv", "xs,z\n1,2\n", "no column for the input 'x'. Its columns are 'xs' and 'z'"),
        ("a.csv", "w\n1\n", "no column for the input 'x'"),
        ("a.csv", "x\n1e39\n", "does not fit float32"),
        ("a.csv", "x,z\n", "it has no rows"),
        ("a.csv", "", "it has no rows"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.csv.gz", gzip.compress(b"x\n1\n" * 999, mtime=0)[:-9], "damaged or cut short"),
        ("a.jsonl", '{"x": 1}\n{"x": }\n', "line 2: it is not JSON"),
        ("a.jsonl", '{"x": 1}\n{"z": 1}\n', "line 2: it has no 'x'"),
        ("a.jsonl", '{"x": 1, "x": 2}\n', "the key 'x' is repeated"),
        ("a.jsonl", '{"x": [[1], [2, 3]]}\n', "its lists differ in length"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.json", '{"instances": [\n1,\n2 3]}', "line 3: it is not JSON"),
        ("a.json", '{"instances": []}', "it has no rows"),
        ("a.xml", "<x/>", "no known format"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_text_is_refused_with_its_cause(tmp_path, name, content, said):
    assert said in refusal(saved(tmp_path, name, content), X)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "x\n1,5\n2\n"),
        ("a.csv", "Readings\n\nx\n1.5\n2\n"),
        ("a.csv", "1.5\n2\n"),
        ("a.txt", "1.5\n2"),
        ("a.json", '{"instances": [1.5, 2]}'),
        ("a.json", '{"inputs": [1.5, 2]}'),
    ],
)
def test_one_column_needs_no_delimiter_and_no_name(tmp_path, name, content):
    assert read(saved(tmp_path, name, content), X) == {"x": [1.5, 2]}


@pytest.mark.parametrize(
    "content",
    [
        'x\n"[1, 2]"\n3 4\n',
        "z,x_1,x_0\n0,2,1\n0,4,3\n",
        "a,b\n1,2\n3,4\n",
        "1,2\n3,4\n",
        "1.0 2.0\n3.0 4.0\n",
    ],
)
def test_cells_or_columns_make_a_vector(tmp_path, content):
    path = saved(tmp_path, "a.csv", content)

    assert read(path, {"x": spec("f4", None, 2)}) == {"x": [[1, 2], [3, 4]]}


def test_a_missing_cell_is_nan_or_empty_and_never_an_integer(tmp_path):
    path = saved(tmp_path, "a.csv", "x,s,z\nNA,NA,1\n,None,1\n")
    found = read(path, X | {"s": spec(object, None)})

    assert all(map(math.isnan, found["x"]))
    assert found["s"] == [b"", b"None"]
    assert "line 2" in refusal(path, {"x": spec("i8", None)})
    assert "the label 'x' is missing" in refusal(path, {"z": spec("i8", None)}, "x")


def test_a_stray_quote_in_tab_separated_text_swallows_no_rows(tmp_path):
    path = saved(tmp_path, "a.tsv", 'y\ts\n1\t"so, it\n0\tends"\n1\t"a" b\n')

    assert read(path, {"s": spec(object, None)})["s"] == [b'"so, it', b'ends"', b'"a" b']


def test_a_last_row_that_is_no_sum_is_kept(tmp_path):
    assert read(saved(tmp_path, "a.csv", "firm,x\nEsso,1\nTotal,5\n"), X) == {"x": [1, 5]}


def test_lines_of_text_are_taken_as_they_stand(tmp_path):
    (batch,) = read_batches(
        saved(tmp_path, "a.txt", 'a, "b" \r\n\r\nNA'), {"s": spec(object, None)}
    )

    assert (batch.inputs["s"].tolist(), batch.lines) == ([b'a, "b" ', b"", b"NA"], (1, 2, 3))


def test_a_long_json_list_is_read_across_its_buffers(tmp_path):
    numbers = [n + 0.25 for n in range(15_000)]

    assert read(saved(tmp_path, "a.json", json.dumps(numbers)), X, batch_size=999) == {"x": numbers}


_CELLS = st.text('ab ,;"\n|é', min_size=1).map(str.strip).filter(bool)


@given(
    st.lists(st.tuples(_CELLS, st.integers(-(2**63), 2**63 - 1)), min_size=1),
    st.sampled_from(",;\t"),
)
def test_whatever_pythons_csv_writes_is_read_back(rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("s", "n"), *rows])
    with tempfile.TemporaryDirectory() as folder:
        path = saved(Path(folder), "a.csv", text.getvalue())
        found = read(path, {"s": spec(object, None), "n": spec("i8", None)})

    assert found == {"s": [s.encode() for s, _ in rows], "n": [n for _, n in rows]}
