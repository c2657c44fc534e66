"""Public logs and logs made after bug reports. They live outside the repository."""

import json
from collections import defaultdict

import pytest

from benchmarks import logs as benchmark
from diagnosis import diagnose


@pytest.mark.long
def test_public_logs_import_with_their_values_and_are_diagnosed(shared, imported):
    for entry in benchmark.read_manifest(shared / "logs"):
        run = imported([shared / "logs" / entry["file"]])
        assert (run.info().source, benchmark.find_wrong_values(run, entry)) == (
            entry["framework"],
            [],
        )
        rules = set(benchmark.list_alarms(run) or ())
        assert rules >= {failure["rule"] for failure in entry["failures"]}, entry["file"]
        # These were labelled without asking whether they learn.
        assert entry["label"] != "healthy" or rules <= {"no-learning"}, entry["file"]


@pytest.mark.long
def test_field_logs_rank_their_main_problem_first(shared, imported):
    scores = defaultdict(list)
    for entry in benchmark.read_manifest(shared / "field-logs"):
        run = imported([shared / "field-logs" / entry["file"]])
        for title, right in benchmark.score_entry(entry, benchmark.list_alarms(run)):
            scores[title].append(right)

    assert sum(scores.pop("Healthy runs warned of")) <= 1
    assert len(scores) == 4 and all(
        sum(results) >= 0.9 * len(results) for results in scores.values()
    ), scores


@pytest.mark.long
@pytest.mark.parametrize("directory", ["reports", "field-reports"])
def test_each_report_gets_its_answer(shared, imported, directory):
    for case in json.loads((shared / directory / "expected.json").read_text()):
        problems = diagnose(imported([shared / directory / case["file"]])).problems
        causes = {finding.rule: finding.cause for finding in problems}
        forbidden = causes if case["must_not_find"] == ["*"] else case["must_not_find"]

        assert causes.keys() >= set(case["must_find"]), case["file"]
        assert causes.keys().isdisjoint(forbidden), case["file"]
        assert causes.items() >= case.get("must_cause", {}).items(), case["file"]
        assert not causes.items() & case.get("must_not_cause", {}).items(), case["file"]
        assert "must_lead" not in case or problems[0].rule == case["must_lead"], case["file"]
