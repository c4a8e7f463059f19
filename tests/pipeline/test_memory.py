import threading

from export_pipeline import run
from export_pipeline.pipeline import memory
from tests.pipeline.project import SCALE, write
from tests.processes import wait_for

NEIGHBOURS = """
import os
import signal
import time
from pathlib import Path

from scale import build

HERE = Path(__file__).parent

def logged(name):
    with (HERE / "log").open("a") as log:
        print("in", file=log, flush=True)
        time.sleep(0.3)
        print("out", file=log, flush=True)
    raise ValueError("that is all")

def neighbour():
    (HERE / "busy").touch()
    while not (HERE / "killed").exists():
        time.sleep(0.01)
    raise ValueError("that is all")

def crowded_out():
    while not (HERE / "busy").exists():
        time.sleep(0.01)
    if not (HERE / "killed").exists():
        (HERE / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return build()
"""


def test_work_is_admitted_by_size_and_in_turn():
    budget, admitted = memory.Budget(10), []

    def work(amount):
        with budget.reserve(amount):
            admitted.append(amount)

    with budget.reserve(6):
        work(4)
        threads = [threading.Thread(target=work, args=(amount,)) for amount in (50, 1)]
        for count, thread in enumerate(threads, 1):
            thread.start()
            wait_for(lambda count=count: budget.waiting == count)
        assert admitted == [4]
    for thread in threads:
        thread.join()
    assert admitted == [4, 50, 1]


def test_large_exports_take_turns(tmp_path, monkeypatch):
    config = """
        output: out
        defaults: {source: "builders.py:logged", depends_on: [weights.bin]}
        exports: [{name: a, args: {name: a}}, {name: b, args: {name: b}}]
    """
    write(tmp_path, {"scale.py": SCALE, "builders.py": NEIGHBOURS, "c.yaml": config})
    with (tmp_path / "weights.bin").open("wb") as weights:
        weights.truncate(60_000_000)
    monkeypatch.setenv(memory.VARIABLE, "1")  # Room for two small exports, but not for these.
    run(tmp_path / "c.yaml")
    assert (tmp_path / "log").read_text().split() == ["in", "out", "in", "out"]


def test_a_child_that_is_killed_in_company_is_tried_again_alone(tmp_path):
    config = """
        output: out
        exports:
          - {name: neighbour, source: builders.py:neighbour}
          - {name: victim, source: builders.py:crowded_out}
    """
    write(tmp_path, {"scale.py": SCALE, "builders.py": NEIGHBOURS, "c.yaml": config})
    assert [result.status for result in run(tmp_path / "c.yaml")] == ["failed", "published"]
