import io
import json
import signal

import numpy as np
import pytest
import tensorflow as tf
from rich.console import Console

from export_pipeline.cli import terminal
from export_pipeline.cli.diff_display import print_difference
from export_pipeline.cli.inspect_display import print_inspection
from export_pipeline.cli.main import main
from export_pipeline.inspection.difference import diff_models
from export_pipeline.inspection.document import inspect_model
from tests.cli import Finished, command
from tests.inspection.models import KERNEL, save_function, save_scorer

HOSTILE = "[bold]x[/]\x1b[2J\nThe same"


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    kernel = KERNEL.copy()
    kernel[0, 0, :3] = np.nan, np.inf, 1e6
    return save_scorer(tmp_path_factory.mktemp("changed") / "model", kernel=kernel, output=HOSTILE)


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.fixture
def in_process(monkeypatch, capsys):
    """Like `command`, but all its calls share one import of TensorFlow."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments, expect):
        assert main(list(map(str, arguments))) == expect
        return Finished(expect, *capsys.readouterr())

    return run


def test_inspect_prints_valid_json(changed, in_process):
    flags = "--json", "--tensor=kernel", "--reshape=2,-1", "--region=[1]"
    [kernel] = strict_json(in_process("inspect", changed, *flags, expect=0).stdout)["variables"]
    assert (kernel["non_finite"], kernel["outside_float16"]) == (2 / 128, 1 / 128)
    assert kernel["regions"]["[1]"]["variance"] == pytest.approx(KERNEL[2:].var())


def test_inspect_loads_the_model_for_its_memory_and_its_answer(tmp_path, in_process):
    table = tf.Variable(tf.fill([4000, 4000], 0.5))
    spec = tf.TensorSpec([None], tf.int32, name="id")
    folder = save_function(tmp_path / "m", lambda i: tf.gather(table, i)[:, 0], spec, table=table)
    found = strict_json(in_process("inspect", folder, "--json", expect=0).stdout)
    assert 64e6 < found["memory_bytes"] < 96e6
    assert found["signatures"]["serving_default"]["answer"] == '{"outputs": [0.5]}'
    print_inspection(found, everything=False, only_tensors=False)
    shown = in_process("inspect", folder, "--noload", expect=0).stdout
    for words in ("Memory after loading", '{"outputs": [0.5]}', " ms (", "are untried"):
        assert shown.count(words) == 1


def test_diff_exits_0_1_or_2(scorer, changed, tmp_path, in_process):
    assert "The same" in in_process("diff", scorer, scorer, expect=0).stdout
    done = command("diff", scorer, changed, "--json", f"--report={tmp_path}/d.html", expect=1)
    assert strict_json(done.stdout)["changed"] == ["layers/0/kernel"]
    assert "layers/0/kernel" in (tmp_path / "d.html").read_text()
    assert "does not exist" in in_process("diff", scorer, tmp_path / "absent", expect=2).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["inspect", "model.py:build"], "runs no code"),
        (["inspect", "m", "--region=edge"], "not a region"),
        (["inspect", "absent"], "absent does not exist"),
        (["inspect", "m", "--reshape=2,2"], "--region"),
        (["diff", "a", "b", "--label=y"], "--samples"),
        (["diff", "a", "b", "--report=d.md"], "only in HTML"),
    ],
)
def test_bad_usage(arguments, words):
    assert words in command(*arguments, expect=2).stderr


def test_a_terminal_gets_a_screenful_that_keeps_the_faulty_tensor(tmp_path, monkeypatch):
    weights = {f"w{number}": tf.Variable(np.ones(number + 2)) for number in range(50)}
    faulty = "a_name_that_is_far_too_long_to_share_a_line_with_figures"
    state = tf.train.Checkpoint(**weights, **{faulty: tf.Variable([np.nan])})
    console = Console(
        file=io.StringIO(), force_terminal=True, color_system=None, width=80, height=25
    )
    monkeypatch.setattr(terminal, "stdout", lambda: console)
    print_inspection(inspect_model(state.write(str(tmp_path / "c"))), False, only_tensors=True)
    lines = console.file.getvalue().splitlines()[2:]
    assert lines[lines.index(f"  {faulty}") + 1].endswith("100%")
    assert lines[-1] == "  and 11 lesser ones, which --all lists"
    assert max(map(len, lines)) <= 80


def test_names_stay_text_in_the_terminal(scorer, changed, tmp_path, capsys):
    named = save_function(tmp_path / "m", tf.negative, tf.TensorSpec([1]), name=HOSTILE)
    for model in (changed, named):
        print_inspection(inspect_model(model), everything=True, only_tensors=False)
    print_difference(diff_models(scorer, changed), everything=False)
    shown = capsys.readouterr().out
    assert shown.count(r"[bold]x[/]\x1b[2J\nThe same") == 3
    assert "\x1b" not in shown
    assert "\nThe same" not in shown
    assert shown.endswith("B would break the clients of A.\n")
