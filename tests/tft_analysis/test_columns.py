"""Types, mixed columns and the preprocessing function's wishes, short of running a pipeline."""

import math
import textwrap

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

from tests.platforms import HAS_TF_TRANSFORM, NO_TF_TRANSFORM

if not HAS_TF_TRANSFORM:
    pytest.skip(NO_TF_TRANSFORM, allow_module_level=True)

from export_pipeline.config.fields import FunctionName
from export_pipeline.reads.watch import Watch
from export_pipeline.tft_analysis import schemas
from export_pipeline.tft_analysis.columns import Column, infer_columns
from export_pipeline.tft_analysis.function import PreprocessingFunction
from export_pipeline.tft_analysis.shards import write_shards
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.formats import open_table
from export_pipeline.transforms.samples.records import serialized_example
from tests.samples.support import saved

FUNCTIONS = """
    from pathlib import Path

    import tensorflow as tf
    import tensorflow_transform as tft

    def scale(inputs):
        return {"z": tft.scale_to_z_score(inputs["body_mass"])}

    def reads_files(inputs):
        factor = float(Path(__file__).with_name("factor.txt").read_text())
        words = tf.constant(str(Path(__file__).with_name("words.txt")))
        return {"x": factor * inputs["x"], "id": tft.apply_vocabulary(inputs["s"], words)}

    def returns_a_tensor(inputs):
        return inputs["body_mass"]
"""


def columns_of(*files, **stated):
    return infer_columns(map(open_table, files), stated)


def types_of(*files, **stated):
    return {name: (c.type, c.shape) for name, c in columns_of(*files, **stated).items()}


@pytest.mark.parametrize(
    ("cells", "live", "wanted"),
    [
        ("1 2", "float32", "float32"),
        ("NA NA", "float32", "float32"),
        ("1.0 2.0", "int64", "int64"),
        ("007 12", "string", "string"),
        ("1.5 2", "int64", "float32"),
        ("a b", "float32", "string"),
        ("16777217 2", "float32", "int64"),
    ],
)
def test_the_live_type_stands_where_the_data_fits_it(tmp_path, cells, live, wanted):
    (file := tmp_path / "a.csv").write_text("X,y\n" + "".join(f"{c},a\n" for c in cells.split()))
    column = infer_columns([open_table(file)], {}, {"x": live, "gone": "int64"})["X"]

    assert (column.type, column.mostly_numbers) == (wanted, False)
    assert infer_columns([open_table(file)], {"x": "string"}, {"x": live})["X"].type == "string"


def test_a_gap_does_not_turn_a_live_integer_into_a_float(tmp_path):
    (file := tmp_path / "a.csv").write_text("x,y\n1,a\n,b\n")
    column = infer_columns([open_table(file)], {}, {"x": "int64"})["x"]

    assert (column.type, column.mostly_numbers) == ("int64", True)
    assert "line 3: the feature 'x' is missing" in column.doubt


def converted(file, columns):
    rows = write_shards([open_table(file)], columns, columns, file.with_name("shards"))
    table = pa.ipc.open_file((file.with_name("shards") / "0.arrow").read_bytes()).read_all()
    assert table.num_rows == rows
    return table.to_pydict()


@pytest.fixture(scope="module")
def function(tmp_path_factory):
    folder = tmp_path_factory.mktemp("functions")
    saved(folder, "factor.txt", "2")
    saved(folder, "words.txt", "a\nb\n")
    file = saved(folder, "functions.py", textwrap.dedent(FUNCTIONS))
    return lambda name: PreprocessingFunction(f"{file}:{name}")


def test_types_are_inferred_from_every_row_of_every_file(tmp_path):
    first = saved(tmp_path, "a.csv", "n,gap,late,s,zip\n" + "1,1,1,a,01\n" * 3000 + "2,NA,1,,02\n")
    second = saved(tmp_path, "b.csv", "S;Late;N;Gap;Zip\nb;0,5;3;3;03\n")

    assert types_of(first, second, zip="string") == {
        "n": ("int64", ()),
        "gap": ("float32", ()),
        "late": ("float32", ()),
        "s": ("string", ()),
        "zip": ("string", ()),
    }


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "body_mass,z\n123456781,1\n,1\n"),
        ("a.csv", "body_mass,z\n123456781.0,1\nNA,1\n"),
        ("a.jsonl", '{"body_mass": 123456781}\n{}\n'),
        ("a.parquet", None),
    ],
)
def test_an_id_with_a_gap_is_not_rounded_to_float32(tmp_path, function, name, content):
    file = saved(tmp_path, name, content or "")
    if not content:
        pq.write_table(pa.table({"body_mass": [123456781, None]}), file)

    with pytest.raises(ExportError, match="would lose digits of 123456781"):
        function("scale").fit(columns_of(file), name)
    ids = converted(file, columns_of(file, body_mass="string"))["body_mass"]
    assert ids[0][0].startswith(b"123456781")


def test_words_for_missing_stay_text_and_exact_amounts_raise_no_doubt(tmp_path):
    file = saved(tmp_path, "a.csv", "land,only,n\nDE,NA,20000000\nNA,NA,\nNone,NA,1\n")
    found = converted(file, columns := columns_of(file))

    assert (found["land"], found["only"]) == ([[b"DE"], [b"NA"], [b"None"]], [[b"NA"]] * 3)
    assert columns["n"] == Column("float32", ())


def test_parquet_keeps_its_text_and_its_lists(tmp_path):
    data = {"id": ["1", "NA"], "n": [1, None], "pair": [[1, 2], [3, 4]], "tags": [["a"], None]}
    pq.write_table(pa.table(data), file := tmp_path / "a.parquet")
    found = converted(file, columns_of(file))

    assert types_of(file) == {
        "id": ("string", ()),
        "n": ("float32", ()),
        "pair": ("int64", (2,)),
        "tags": ("string", None),
    }
    assert math.isnan(found.pop("n")[1][0])
    assert found == {"id": [[b"1"], [b"NA"]], "pair": [[1, 2], [3, 4]], "tags": [[b"a"], []]}


def test_a_feature_that_an_example_lacks_is_missing(tmp_path):
    with tf.io.TFRecordWriter(str(file := tmp_path / "a.tfrecord")) as writer:
        for features in [{"n": np.array(1)}] * 300 + [{"n": np.array(2), "late": np.array(5)}]:
            writer.write(serialized_example(features))
    found = converted(file, columns_of(file))

    assert types_of(file) == {"n": ("int64", ()), "late": ("float32", ())}
    assert (found["late"][-1], math.isnan(found["late"][0][0])) == ([5], True)


def test_a_given_schema_decides_and_a_cell_that_breaks_it_is_named(tmp_path):
    text = """
        feature { name: "n" type: INT shape {} presence { min_fraction: 1 } }
        feature { name: "s" type: BYTES }
    """
    columns = schemas.read_schema(saved(tmp_path, "schema.pbtxt", text.encode("utf-16")))

    assert columns == {"n": Column("int64", ()), "s": Column("string", None)}
    with pytest.raises(ExportError, match=r"a\.csv, line 3: the feature 'n': the value is missing"):
        converted(saved(tmp_path, "a.csv", "n,s\n1,7\nNA,8\n"), columns)
    with pytest.raises(ExportError, match="not a TensorFlow Metadata schema"):
        schemas.read_schema(saved(tmp_path, "schema.pbtxt", "n: int"))


def test_columns_take_the_functions_spelling_and_unused_ones_may_be_mixed(tmp_path, function):
    file = saved(tmp_path, "a.csv", "Body Mass,ticket\n1,1\n2,A/5\n")
    columns, used = function("scale").fit(columns_of(file), "a.csv")

    assert (set(columns), used) == ({"body_mass", "ticket"}, {"body_mass"})


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        (
            "scale",
            "body_mass,z\n1,0\nheavy,0\n3,0\n",
            r"a\.csv, line 3: the feature 'body_mass' has mixed",
        ),
        (
            "scale",
            "body_mass,z\n1,0\nheavy,0\nlight,0\n",
            r"a\.csv, line 3: the feature 'body_mass' has mixed",
        ),
        (
            "scale",
            "body_mas,z\n1,0\n",
            r"no feature 'body_mass' in a\.csv\. Did you mean 'body_mas'",
        ),
        ("returns_a_tensor", "body_mass,z\n1,0\n", "must return a dict"),
    ],
)
def test_data_that_the_function_cannot_take_is_explained(tmp_path, function, name, data, said):
    with pytest.raises(ExportError, match=said):
        function(name).fit(columns_of(saved(tmp_path, "a.csv", data)), "a.csv")


def test_the_files_that_the_function_reads_are_noted(function):
    reads_files = function("reads_files")
    name = FunctionName(f"{reads_files.function.__code__.co_filename}:reads_files")
    with (watch := Watch(name)).watching():
        reads_files.fit({"x": Column("float32", ()), "s": Column("string", ())}, "")
    names = {read["path"].rpartition("/")[2] for read in watch.reads()}

    assert {"functions.py", "factor.txt", "words.txt"} <= names
