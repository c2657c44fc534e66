"""The reward or the environment fails on so many rollouts that little is left to train on."""

import pandas as pd

from diagnosis import limits
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy, Suspect, format_summary
from diagnosis.rule import Rule

NAME = "failed-rollouts"
EXPLANATION = """\
**Detects.** At least the fraction `share` of the latest rollouts were excluded from training, \
because the reward function or the environment raised an error or returned an invalid value.

**Why it matters.** The run trains only on the responses that your code can handle, and its mean \
reward omits the rest.

**Evidence.** The fraction that failed, and the most common error message.

**False alarms.** A server that was down for the last few steps.

**Fixes.** Make the code return a score for a malformed response instead of raising.
"""

CAUSES = {
    "reward": "the reward function fails on them",
    "environment": "the environment fails on them",
}
_SHARES = """
    SELECT 'failed' AS name, step, avg((reward_error NOT NULL)::INT) AS value FROM {rows}
    GROUP BY step"""
_COMMONEST = """
    SELECT reward_error AS error, bool_or(drop_reason = 'tool_error') AS in_environment,
           max(step) AS step, arg_max(rollout_id, (step, rollout_id)) AS rollout_id
    FROM rollouts WHERE reward_error NOT NULL AND step BETWEEN ? AND ?
    GROUP BY ALL ORDER BY count(*) DESC, error LIMIT 1"""
_WIDTH = 300


class FailedRolloutsLimits(limits.Limits, section=NAME):
    share: float = limits.define_fraction(0.25, "Fraction of failed rollouts that counts.")
    critical: float = limits.define_fraction(0.9, "Fraction from which it is critical.")
    steps: int = limits.define_count(5, "The latest steps, over which the fraction is averaged.")


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    limits = evidence.get_limits(FailedRolloutsLimits)
    failure_rates = evidence.read_series("rollouts", _SHARES).get("failed", pd.Series())
    if failure_rates.empty:
        return NotAssessable(NAME, ["rollouts"])
    means = failure_rates.rolling(limits.steps, min_periods=1).mean()
    if means.iloc[-1] < limits.share:
        return None
    crossing_index = int((means < limits.share).to_numpy().nonzero()[0].max(initial=-1)) + 1
    recent_rates = failure_rates.iloc[max(0, crossing_index - limits.steps + 1) :]
    onset = int(recent_rates[recent_rates >= limits.share].index.min())
    last = int(failure_rates.index[-1])
    (most_common_failure,) = evidence.read_rows(_COMMONEST, [onset, last])
    cause = "environment" if most_common_failure["in_environment"] else "reward"
    summary = (
        f"From step {onset}, {failure_rates.loc[onset:].mean():.0%} of the rollouts are excluded "
        "from training"
    )
    return Finding(
        NAME,
        "critical" if means.iloc[-1] >= limits.critical else "warning",
        onset,
        last,
        format_summary(summary, CAUSES[cause]),
        cause,
        [f"The most common error: {most_common_failure['error'][:_WIDTH]}"],
        [Remedy({}, f"Fix the {cause}, so that it scores such a response and does not fail.")],
        signals=["reward_error_fraction"],
        suspects=[
            Suspect(
                most_common_failure["step"],
                most_common_failure["rollout_id"],
                f"the {cause} failed on it",
            )
        ],
    )


RULE = Rule(
    NAME,
    "Failed rollouts",
    EXPLANATION,
    check_run,
    kind="waste",
    harm=0.8,
    causes=CAUSES,
    limits=FailedRolloutsLimits,
    leads_to=("no-learning", "no-update"),
    lasting=True,
    judges_training=False,
)
