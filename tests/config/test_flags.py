import argparse

import pytest

from export_pipeline.config.flags import add_setting_flags, settings_in
from export_pipeline.config.loading import settings_from
from export_pipeline.transforms.errors import UsageError


def parse(*arguments):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("source")
    add_setting_flags(parser)
    options = parser.parse_args([*arguments, "a.b:c"])
    keys = {"name": "m", "source": options.source, **settings_in(options)}
    return settings_from(keys, "/here", check_files=False)


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        (["--precision=FP16"], "precision", "float16"),
        (["--max_error", "1e-3"], "max_error", 0.001),
        (["--max_error={y: 0.5}"], "max_error", {"y": 0.5}),
        (["--samples=rows.csv"], "samples", "/here/rows.csv"),
        (["--version_number=12"], "version_number", 12),
        (["--strip_control_dependencies"], "strip_control_dependencies", True),
        (["--strip_control_dependencies=True"], "strip_control_dependencies", True),
        (["--warmup=false"], "warmup", False),
        (["--nowarmup"], "warmup", False),
        (["--warmup"], "warmup", True),
        (["--server={xla: true}"], "server", {"xla": True}),
        (["--keep_float32=a,b", "--keep_float32=c"], "keep_float32", ["a,b", "c"]),
        (["--depends_on="], "depends_on", []),
        (["--args={n: 2, s: x}"], "args", {"n": 2, "s": "x"}),
        (["--signatures=predict"], "signatures", {"predict": "predict"}),
    ],
)
def test_a_flag_sets_its_key_and_no_other(flags, key, value):
    assert parse(*flags).model_dump(exclude_unset=True) == {
        "name": "m",
        "source": "a.b:c",
        key: value,
    }


def test_warm_up_takes_real_rows_only_when_asked_and_given_some():
    assert parse("--warmup=samples", "--samples=rows.csv").warmup == "samples"
    with pytest.raises(UsageError, match="rows of `samples`"):
        parse("--warmup=samples")
    with pytest.raises(UsageError, match="true, false or samples"):
        settings_from({"name": "m", "source": "a.b:c", "warmup": "real"}, "/here")
