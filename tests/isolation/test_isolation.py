import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from export_pipeline.isolation import ChildDied, ChildTimedOut, launch, run_in_child
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.progress import listening
from tests.processes import is_gone, wait_for

TASKS = "tests.isolation.tasks"


def test_calls_from_many_threads_each_get_their_own_answer():
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda n: run_in_child(f"{TASKS}:add_with_tensorflow", n, 10), range(8))
    assert list(sums) == list(range(10, 18))


def test_a_refusal_arrives_with_its_figures():
    with pytest.raises(ExportError, match=r"^no, because$") as raised:
        run_in_child(f"{TASKS}:refuse")
    assert raised.value.gate == {"rows": 3}


def test_any_other_error_is_named_without_a_traceback(capfd):
    with pytest.raises(ExportError, match=r"ValueError: math domain error\n.*--debug"):
        run_in_child("math:sqrt", -1)
    assert capfd.readouterr().err == ""


def test_debug_shows_the_traceback(capfd, monkeypatch):
    monkeypatch.setenv("EXPORT_PIPELINE_DEBUG", "1")
    with pytest.raises(ExportError):
        run_in_child("math:sqrt", -1)
    assert "Traceback" in capfd.readouterr().err


def test_prints_go_to_stderr_as_text_and_noise_goes_nowhere(capfd):
    run_in_child(f"{TASKS}:talk")
    assert capfd.readouterr() == ("", "from the user \\x1b[2J\nbar 100%\n")


def test_a_signal_is_named_with_the_last_words():
    with pytest.raises(ChildDied, match=r"SIGABRT.*\n  Check failed: x > 0$"):
        run_in_child(f"{TASKS}:abort_with_last_words")


@pytest.mark.parametrize("code", [0, 3])
def test_an_exit_without_an_answer_is_a_failure(code):
    with pytest.raises(ChildDied, match=f"exited with code {code}"):
        run_in_child("os:_exit", code)


def test_progress_reaches_the_callers_listener():
    heard = []
    with listening(lambda *report: heard.append(report)):
        run_in_child(f"{TASKS}:count_to", 1000)
    assert heard[0] == ("counting", 1, 1000)
    assert heard[-1] == ("counting", 1000, 1000)


def test_a_timeout_kills_the_child():
    with pytest.raises(ChildTimedOut):
        run_in_child("time:sleep", 600, timeout=0.1)


def test_a_child_has_the_callers_present_surroundings(monkeypatch, tmp_path):
    run_in_child("os:getpid")
    monkeypatch.setenv("SET_LATE", "yes")
    monkeypatch.chdir(tmp_path)
    assert run_in_child(f"{TASKS}:surroundings") == ("yes", str(tmp_path))


def test_children_draw_different_random_numbers():
    assert run_in_child(f"{TASKS}:draw") != run_in_child(f"{TASKS}:draw")


def test_a_child_may_choose_keras_2_and_the_next_is_unaffected():
    assert run_in_child(f"{TASKS}:keras_homes", True) == {"tf_keras"}
    assert run_in_child(f"{TASKS}:keras_homes", False) == {"keras"}


def test_nothing_outlives_a_caller_that_is_killed(tmp_path):
    file = tmp_path / "pids"
    script = (
        "from export_pipeline.isolation import run_in_child\n"
        f"run_in_child('{TASKS}:hang_with_grandchild', {os.fspath(file)!r})"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2]) as caller:
        try:
            wait_for(file.exists)
        finally:
            caller.kill()
    wait_for(lambda: all(is_gone(int(pid)) for pid in file.read_text().split()))


def test_on_macos_a_child_is_a_new_python_whose_imports_take_none_of_its_time(
    monkeypatch, tmp_path
):
    (tmp_path / "slow_to_import.py").write_text("import time; time.sleep(3)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(launch, "_MUST_EXEC", True)
    monkeypatch.setattr(launch, "_server", launch.ForkServer(["slow_to_import"]))
    try:
        assert run_in_child(f"{TASKS}:lineage", "slow_to_import", timeout=2.5) == ("exec", True)
    finally:
        launch.stop_children()


def test_the_choice_that_tf_transform_made_here_does_not_reach_a_child(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_transform", object())
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")
    monkeypatch.setattr("psutil.Process.environ", lambda _: {})
    assert run_in_child(f"{TASKS}:keras_homes", False) == {"keras"}
