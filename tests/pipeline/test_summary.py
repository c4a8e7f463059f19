"""What the terminal says of a result."""

import pytest

from export_pipeline.cli.summary import print_summary
from export_pipeline.plan.result import Result


@pytest.mark.parametrize(
    ("cause", "heading"), [("refused", "m: failed (refused by a check)"), ("error", "m: failed")]
)
def test_a_failure_is_not_put_down_to_the_reason_that_it_ran(cause, heading, capsys):
    print_summary([Result("m", "failed", cause=cause, reason="source changed")])

    assert capsys.readouterr().out.strip() == heading


@pytest.mark.parametrize("change", ["faster", "none"])
def test_latency_is_shown_only_where_it_is_not_noise(change, capsys):
    latency = {"rows": 32, "source_ms": 8.0, "result_ms": 2.5, "change": change}

    print_summary([Result("m", "checked", notes={"gate": {"latency": latency}})])

    assert ("8 ms -> 2.5 ms for 32 rows" in capsys.readouterr().out) == (change == "faster")
