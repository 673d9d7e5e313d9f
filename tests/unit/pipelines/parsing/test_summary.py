from collections import Counter

import pytest

from pipelines.parsing.summary import RunSummary


@pytest.mark.parametrize(
    ("error_kind", "retried_count", "unchanged_count", "max_fraction", "is_failed"),
    [
        ("unreachable", 60, 940, 0.05, True),
        ("unreachable", 2, 0, 0.05, True),
        ("unreachable", 40, 960, 0.05, False),
        ("unreachable", 5, 5, 0.05, False),
        ("unreachable", 60, 0, 1, False),
        ("missing", 60, 0, 0.05, False),
    ],
)
def test_repeated_failures_fail_a_run_only_in_an_outage(
    error_kind, retried_count, unchanged_count, max_fraction, is_failed
):
    summary = RunSummary(
        output="out",
        model_id="model",
        plan={"retried": retried_count, "unchanged": unchanged_count, "removed": 9, "skipped": 5000},
        attempted_count=retried_count,
        failures=Counter({error_kind: retried_count}),
    )
    assert bool(summary.get_failure_reason(max_fraction)) == is_failed
