import collections
import json
import subprocess
import sys
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from export_pipeline.config import document
from export_pipeline.config.loading import load_config, settings_from
from export_pipeline.config.schema import SCHEMA_FILE, config_schema
from export_pipeline.transforms.errors import UsageError

CLEAN = """\
output: serving
exports:
  - name: café
    source: my models/m.py:build
    precision: float16
    max_error: 0.001
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "a [b]"
    for name in ("my models/m.py", "m.py", "rows.csv", "trained/b.keras", "trained/a.1/x"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def load(project, text, **options):
    data = text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode()
    (project / "c.yaml").write_bytes(data)
    return load_config(project / "c.yaml", **options)


def refusal(project, text, **options):
    with pytest.raises(UsageError) as raised:
        load(project, text, **options)
    return str(raised.value).replace(f"{project}/", "")


def with_keys(*lines, name="m", source="m.py:build"):
    """A config whose `lines` start at line 5."""
    keys = [f"name: {name}", f"source: {source}", *lines]
    return "output: out\nexports:\n  - " + "\n    ".join(keys)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace(": ", ":\t").replace("\n", "\t# note\n").encode(),
        CLEAN.replace("\n", "  \r\n\r\n").encode(),
        CLEAN.replace("  ", "\xa0\xa0").encode(),
        CLEAN.replace("precision: float16", "Precision:  FP16").encode(),
        CLEAN.replace("float16", "half").replace("output", "OUTPUT").encode(),
        CLEAN.replace("my models/", "my models\\").encode(),
        *(CLEAN.replace("0.001", n).encode() for n in ("1e-3", "'1E-3'", "0,001", "0.1%")),
        json.dumps(YAML(typ="safe").load(CLEAN), indent="\t").encode(),
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(project, saved):
    config = load(project, saved)

    assert config.output == f"{project}/serving"
    assert config.exports[0].model_dump(exclude_unset=True) == {
        "name": "café",
        "source": f"{project}/my models/m.py:build",
        "precision": "float16",
        "max_error": 0.001,
    }


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-be"])
def test_a_config_in_an_unmarked_encoding_is_not_guessed_at(project, encoding):
    said = "c.yaml, line 3 is not UTF-8 text. Save it as UTF-8"

    assert refusal(project, CLEAN.encode(encoding)).startswith(said)


def test_a_tilde_is_the_home_folder(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project / "trained"))
    config = load(project, with_keys(source="~/b.keras").replace("out\n", "~/out\n"))

    assert (config.output, config.exports[0].source) == (
        f"{project}/trained/out",
        f"{project}/trained/b.keras",
    )


def test_words_stay_as_typed_and_args_take_yamls_types(project):
    keys = ["samples: rows.csv", "label: no", "args: {a: 1e-3, b: '2', c: true, d: [3, ~], e: 007}"]
    (export,) = load(project, with_keys(*keys, name="1.10")).exports

    assert (export.name, export.label) == ("1.10", "no")
    assert export.args == {"a": 0.001, "b": "2", "c": True, "d": [3, None], "e": "007"}


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("precison: int8", "unknown key 'precison'. Did you mean 'precision'?"),
        ("name: n", "the key 'name' is repeated from line 3"),
        ("Name: n", "the key 'name' is repeated"),
        ("precision: float61", "'float61' is not known. Did you mean 'float16'?"),
        ("device: gpu zero", "'gpu zero' is not a device"),
        ("max_error: -1", "greater than or equal to 0"),
        ("max_error: nan", "a finite number"),
        ("max_error: {y: lots}", "`max_error.y`: it must be a number, not 'lots'"),
        ("min_agreement: 99", "less than or equal to 1"),
        ("keep_versions: 0", "greater than or equal to 1"),
        ("version_number: 1.5", "a whole number"),
        ("version_number: 9223372036854775808", "less than"),
        ("timeout: 1,500", "can be read in two ways"),
        ("signatures: {}", "it is empty"),
        ("samples: row.csv", "row.csv does not exist. Did you mean 'rows.csv'?"),
        ("encoding: base64", "'base64' is no encoding"),
        ("label: y", "`label` names a column of `samples`"),
        ("max_accuracy_drop: 0", "needs `samples` and their `label`"),
        ("preprocess: {fn: 'm.py:f'}", "give both `fn` and `data`"),
        ("preprocess: {form: x}", "unknown key 'form'. Did you mean 'from'?"),
        ("weights: [{restore: {from: x, scop: a}}]", "`weights[0].restore`: unknown key 'scop'"),
        ("verify: none\n    precision: auto", "keep `verify: outputs`"),
        ("format: keras\n    precision: int8", "needs `format: savedmodel`"),
        ("format: checkpoint\n    precision: float16", "to train on, and takes float32"),
        ("args: !!python/object/apply:os.getcwd []", "are not read"),
        ("args: *nothing", "has no finished anchor"),
        ("args: a: b", "this is not YAML"),
    ],
)
def test_a_mistake_is_named_with_its_line(project, key, said):
    message = refusal(project, with_keys(key))

    assert message.startswith("c.yaml:5: ")
    assert said in message


@pytest.mark.parametrize(
    "name", ["../up", "/root", "a/b", "a\\b", "..", ".analyses", "models.config", '"a\\nb"']
)
def test_a_name_must_be_a_plain_folder_in_the_output(project, name):
    assert refusal(project, with_keys(name=name)).startswith("c.yaml:3: `name`")


def test_every_mistake_is_listed_at_once(project):
    message = refusal(
        project,
        """
        output: out
        exports:
          - {name: a, source: trained/b.keras, args: {x: 1}}
          - {name: b}
          - {source: m.py:build}
        """,
    )

    assert message.splitlines() == [
        "c.yaml:3: `args` are for a builder, and `source` is not one (file.py:function).",
        "c.yaml:4: it has no `source`. Give one, or `preprocess` for a transform alone.",
        "c.yaml:5: the key `name` is missing.",
    ]


def test_two_exports_cannot_share_a_name(project):
    text = with_keys() + "\n  - {name: M, source: m.py:build}"

    assert refusal(project, text).startswith("c.yaml:5: duplicate name 'M': line 3")


def test_defaults_fill_in_where_they_can_apply(project):
    first, second = load(
        project,
        """
        x-limits: &limits {max_error: 0.5, timeout: 9}
        output: out
        defaults: {precision: int8, args: {n: 1}}
        exports:
          - {name: a, source: "m.py:build", <<: *limits, timeout: 3}
          - {name: b, source: trained/b.keras, precision: null}
        """,
    ).exports

    assert (first.precision, first.args, first.max_error, first.timeout) == (
        "int8",
        {"n": 1},
        0.5,
        3,
    )
    assert (second.precision, second.args) == (None, {})


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("trained/*", {"a.1": "trained/a.1", "b": "trained/b.keras"}),
        ("trained/*/x", {"a.1": "trained/a.1/x"}),
        ("**/*.keras", {"b": "trained/b.keras"}),
        ("my*/*.py:build", {"m": "my models/m.py:build"}),
        ("run/*", {"ckpt-1": "run/ckpt-1"}),
    ],
)
def test_a_glob_gives_one_export_for_each_match(project, pattern, found):
    (project / "run").mkdir()
    for name in ("ckpt-1.index", "ckpt-1.data-00000-of-00001", "checkpoint", ".hidden"):
        (project / "run" / name).touch()
    text = with_keys("depends_on: ['{stem}.txt']", name="shop-{stem}", source=f"'{pattern}'")

    assert [(e.name, e.source, e.depends_on) for e in load(project, text).exports] == [
        (f"shop-{stem}", f"{project}/{source}", [f"{project}/{stem}.txt"])
        for stem, source in found.items()
    ]


def test_a_bucket_glob_gives_one_export_for_each_match(project, monkeypatch):
    listing = {"s3://b/t/*": ["s3://b/t/v1.2", "s3://b/t/x.h5"]}
    monkeypatch.setattr("export_pipeline.storage.glob", listing.get)
    text = with_keys(name="'{stem}'", source="s3://b/t/*")

    assert [e.name for e in load(project, text).exports] == ["v1.2", "x"]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("trained/*", "2 sources match, so put {stem} in the name"),
        ("trained/*.h5", "nothing matches"),
        ("trained/c.keras", "trained/c.keras does not exist"),
        ("n.py:build", "n.py does not exist"),
        ("m.py", "as m.py:function"),
    ],
)
def test_a_source_must_be_there(project, source, said):
    assert said in refusal(project, with_keys(source=source))


def test_only_selects_exports_and_overlooks_the_files_of_the_rest(project):
    text = with_keys(name="shop") + "\n  - {name: gone, source: nowhere}"

    assert [export.name for export in load(project, text, only=["sh*"]).exports] == ["shop"]
    assert "Did you mean 'shop'?" in refusal(project, text, only=["shob"])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "expands",
        ),
        ("a: &a " + "x" * 100_000 + "\nb: [" + "*a, " * 1000 + "]", "expands"),
        ("[" * 100_000, "nested deeper"),
        pytest.param("a: [" + "1," * 1_000_001, "1,000,000 values", id="refused unparsed"),
        (
            "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)),
            "nested deeper",
        ),
        ("a: &a [*a]", "no finished anchor"),
        ("#" * (document.MAX_CHARACTERS + 1), "longer than the limit"),
        ("", "it is empty"),
        ("- a", "must be a map"),
        ("output: a\n---\noutput: b", "second document"),
        ("output: a\nserved_from: models", "absolute path or the URL"),
        ("output: a\nserved_from: [/models]", "absolute path or the URL"),
        ("output: a\nserved_from: /models[eu]", "as a pattern"),
        ("output: a\nprecision: int8", "Put it under `exports` or `defaults`"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_is_no_config_is_refused(project, text, said):
    assert said in refusal(project, text)


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text("ab 1.e:#'\t😀"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab1"), inner, max_size=3),
)


@given(_JSON)
def test_args_survive_json(value):
    assert document.parse(json.dumps({"x": value}), "", "args") == {"x": value}


@given(st.sampled_from(sorted(config_schema()["$defs"]["Export"]["properties"])), _JSON)
def test_any_value_is_accepted_or_explained(key, value):
    try:
        settings = settings_from(
            {"name": "m", "source": "a.b:c", key: value}, "/", check_files=False
        )
    except UsageError as error:
        assert key in str(error)  # noqa: PT017
    else:
        assert settings_from(settings.model_dump(), "/", check_files=False) == settings


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("gpu", "/GPU:0"),
        ("GPU:1", "/GPU:1"),
        ("Keep", "keep"),
        ("/job:a/device:cpu:0", "/job:a/device:CPU:0"),
    ],
)
def test_devices_are_spelled_as_tensorflow_does(typed, meant):
    assert settings_from({"name": "m", "source": "a.b:c", "device": typed}, "/").device == meant


@pytest.mark.parametrize("fields", [{"side": 3}, {"height": 3, "width": 4}])
def test_a_named_tuple_among_the_args_stays_as_it_is(fields):
    size = collections.namedtuple("Size", fields)(**fields)
    settings = settings_from({"name": "m", "source": "a.b:c", "args": {"size": size}}, "/")

    assert settings.args["size"]._asdict() == fields


def test_one_path_object_stands_for_a_list_of_it(tmp_path):
    keys = {"depends_on": tmp_path, "weights": [{"average": {"from": tmp_path}}]}
    settings = settings_from({"name": "m", "source": "a.b:c", **keys}, "/")

    assert settings.depends_on == settings.weights[0].step.from_ == [str(tmp_path)]


def test_the_shipped_schema_is_current():
    stale = "Run: python -m export_pipeline.config.schema"
    assert json.loads(SCHEMA_FILE.read_text()) == config_schema(), stale


def test_reading_a_config_imports_nothing_heavy():
    modules = "export_pipeline.config.loading, export_pipeline.tft_analysis.analyse"
    code = f"import sys, {modules}; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)

    assert not {"tensorflow", "apache_beam", "numpy", "pyarrow"} & set(done.stdout.split())


def test_a_set_of_patterns_has_one_order_and_an_iterator_is_refused(project):
    def step(train):
        finetune = {"data": "rows.csv", "label": "y", "loss": "mse", "train": train}
        keys = {"name": "m", "source": "m.py:build", "weights": [{"finetune": finetune}]}
        return settings_from(keys, project).weights[0].step

    assert step(set("fedcba")).train == list("abcdef")
    with pytest.raises(UsageError, match="train"):
        step(iter(["bias"]))
