import pytest

from export_pipeline.transforms.passes.contract import Pass, PassInput, run_passes

PASSES = [
    Pass("first", lambda it: [{"node": "a"}]),
    Pass("optional", lambda it: 1 / 0, when=lambda options: options["optional"]),
    Pass("last", lambda it: None),
]


def test_only_the_passes_asked_for_run_and_in_order():
    changes = run_passes(PASSES, PassInput(None, {"optional": False}))
    assert list(changes.items()) == [("first", [{"node": "a"}]), ("last", [])]


def test_a_failure_names_its_pass_and_those_before():
    with pytest.raises(ZeroDivisionError) as raised:
        run_passes(PASSES, PassInput(None, {"optional": True}))
    assert raised.value.__notes__ == ["In the pass 'optional', after: first."]
