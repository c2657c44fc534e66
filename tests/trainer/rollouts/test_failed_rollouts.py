"""Runs in which the user's own code fails on what the model writes."""

import pytest

from diagnosis import diagnose
from tests.trainer_harness import GRPO


class Counting:
    def reset(self):
        return "abc"

    def step(self, action):
        return None, int(action), True


class Swapped(Counting):
    def step(self, action):
        return None, 1.0, {"info": 1}, False


class Tolerant(Counting):
    def step(self, action):
        return None, len(action), True


def fussy(response):
    return 1 / (len(response) < 6)


@pytest.mark.parametrize(
    ("settings", "severity", "cause", "message"),
    [
        ("task.name={}:Counting", "critical", "environment", "ValueError: invalid literal"),
        ("task.name={}:Swapped", "critical", "environment", "Return (observation, reward"),
        ("reward.function={}:fussy", "warning", "reward", "ZeroDivisionError"),
    ],
)
def test_error_is_quoted(train, settings, severity, cause, message):
    code = int(severity == "critical")
    run = train(f"{GRPO} steps=2 {settings.format(__name__)}", exit_code=code)
    first = diagnose(run).findings[0]
    assert (first.rule, first.severity, first.cause) == ("failed-rollouts", severity, cause)
    assert message in first.evidence[0] and first.onset_step == 1


def test_environment_without_errors_has_no_finding(train):
    run = train(f"{GRPO} steps=2 task.name={__name__}:Tolerant")
    assert "failed-rollouts" not in [finding.rule for finding in diagnose(run).findings]
