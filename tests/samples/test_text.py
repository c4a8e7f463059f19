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
S = {"s": spec(object, None)}

FORMS = {
    "clean.csv": CSV,
    "mark.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "utf16.csv": CSV.encode("utf-16"),
    "semicolons.csv": GERMAN,
    "grouped.csv": GERMAN.replace("1250,5;1200", "1.250,5;1.200,0"),
    "grouped-us.csv": CSV.replace("1250.5,1200", '"1,250.5","1,200.0"'),
    "tabs.CSV": CSV.replace(",", "\t"),
    "unicode.txt": CSV.replace(",", "\t").encode("utf-16"),
    "stated.csv": "sep=|\n" + CSV.replace(",", "|"),
    "title.csv": "Towns, weighed\n\n" + CSV,
    "padded-title.csv": "Towns;;;\nExported 2024;;;\n;;;\n" + GERMAN,
    "blank-rows.csv": "\n" + CSV.replace("\n", "\n\n"),
    "spaces.csv": CSV.replace(",", " , "),
    "quoted.csv": "".join(f'"{line}"\n'.replace(",", '" , "') for line in CSV.splitlines()),
    "case.csv": CSV.replace("town,mass_g,n,y", "Town,Mass G,N,Y"),
    "index.csv": "".join(f"{n or ''},{line},\n" for n, line in enumerate(CSV.splitlines())),
    "joined.csv": CSV.replace("Pau", "\ufefftown,mass_g,n,y\nPau"),
    "cr-cr-lf.csv": CSV.replace("\n", "\r\r\n"),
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
        ("a.csv", "x;z\n1.200;0,5\n", "'1.200' is ambiguous"),
        ("a.tsv", "x\tz\n1.200\t0,5\n", "'1.200' is ambiguous"),
        ("a.tsv", "x\tday\n1,250\t24.12\n", "'1,250' is ambiguous"),
        ("a.csv", "s,x\na,1\nb,2\nTotal,3\n", "line 4: it looks like the total"),
        ("a.tsv", 'x\ts\n1\t"a\n2\tb"\n', "line 2: a quote here may join several lines"),
        ("a.csv", "0\n0.5\n", "line 1: it could be a row, or the names that pandas"),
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
    assert found["s"] == [b"NA", b"None"]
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


@pytest.mark.parametrize(
    ("name", "content", "wanted"),
    [
        ("a.csv", 's\ngood\n""\nbad\n', ["good", "", "bad"]),
        ("a.csv", "s\n\ngood\n\nbad\n\n", ["", "good", "", "bad"]),
        ("a.csv", "s,n\na,1\n,\n\nb,2\n,\n", ["a", "", "b", ""]),
        ("a.csv", 's\n"a\n\tb"\n"NA"\n" c "\n"d\r\n\r\ne"', ["a\n\tb", "NA", " c ", "d\r\n\r\ne"]),
        ("a.tsv", 'n\ts\n1\t"a\n\tb"\n2\t" c\td"\n', ["a\n\tb", " c\td"]),
        ("a.csv", "s,n\nNA,1\nN/A,2\nnull,3\nnan,4\n", ["NA", "N/A", "null", "nan"]),
        ("a.csv", "s\na\ns\nb\n", ["a", "s", "b"]),
        ("a.json", '{"s": {"0": "a", "2": "c"}, "n": {"0": 1, "1": 2, "2": 3}}', ["a", "c", ""]),
    ],
)
def test_text_cells_are_read_as_written(tmp_path, name, content, wanted):
    assert read(saved(tmp_path, name, content), S) == {"s": [text.encode() for text in wanted]}


def test_no_row_is_taken_for_a_title_or_a_header(tmp_path):
    found = read(saved(tmp_path, "a.csv", "1,\n2,3\n4,5\n"), {"x": spec("f4", None, 2)})

    assert [row[0] for row in found["x"]] == [1, 2, 4]
    assert "line 3: it repeats the header" in refusal(saved(tmp_path, "a.csv", "s,t\na,b\ns,t"), S)


def test_each_column_has_its_own_decimal_mark(tmp_path):
    path = saved(tmp_path, "a.tsv", "x_0\tx_1\n1,250\t1,250\n0,5\t0.5\n")

    assert read(path, {"x": spec("f4", None, 2)}) == {"x": [[1.25, 1250], [0.5, 0.5]]}


def test_na_is_a_label_among_words_and_a_gap_among_numbers(tmp_path):
    path = saved(tmp_path, "a.csv", "x,land,y\n1,DE,1\n2,NA,NA\n")

    assert read(path, X, "land")["label"] == [b"DE", b"NA"]
    assert "line 3: the label 'y' is missing" in refusal(path, X, "y")


def test_an_id_keeps_its_digits_or_is_refused(tmp_path):
    big, pair = 2**53 + 1, {"x": spec("i8", None, 2)}
    mixed = saved(tmp_path, "a.jsonl", json.dumps({"x": [big, 1.0], "y": str(big)}))

    assert read(mixed, pair, "y") == {"x": [[big, 1]], "label": [big]}
    assert "lost digits" in refusal(saved(tmp_path, "a.csv", f"x_0,x_1\n{big}.0,1\n"), pair)


@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r", "utf-16-le"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "s\nда\n"), ("a.txt", "да"), ("a.jsonl", '"да"'), ("a.json", '["да"]')],
)
def test_an_encoding_is_named_and_never_guessed(tmp_path, name, content, encoding):
    path = saved(tmp_path, name, (content + "\n").encode(encoding))

    assert "name its `encoding`" in refusal(path, S)
    assert read(path, S, encoding=encoding)["s"][0] == "да".encode()
    marked = saved(tmp_path, name, content.encode("utf-8-sig"))
    assert read(marked, S, encoding=encoding) == {"s": ["да".encode()]}


def test_lines_are_counted_across_buffers(tmp_path):
    path = saved(tmp_path, "a.csv", b"s\r\n" + (b"a" * 60 + b"\r\n") * 3000)

    assert [row.line for row in open_table(path).rows(["s"])] == list(range(2, 3002))
    path.write_bytes(path.read_bytes() + b"\xe9\r\n")
    assert "line 3002 is not UTF-8" in refusal(path, S)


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
