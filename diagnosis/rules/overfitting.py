"""The validation reward falls while the training reward does not."""

from diagnosis.analyses import progress
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy
from diagnosis.rule import Rule

NAME = "overfitting"
EXPLANATION = """\
**Detects.** The validation reward falls from its best level by `outcome.decline`, and by more \
than the noise of the evaluations, while the training reward rises or is stable.

**Why it matters.** The training reward looks healthy while the model gets worse.

**Evidence.** Both rewards, with the 95% confidence interval of the drop.

**False alarms.** Evaluation settings that changed during the run, such as the length limit.

**Fixes.** Keep the checkpoint from before the drop. Use more prompts or fewer epochs, and \
check what the reward function favors.
"""


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    validation = progress.compute_reward_trend(evidence, "eval_reward")
    training = progress.compute_reward_trend(evidence, "reward")
    if not (validation and training):
        return NotAssessable(NAME, ["2 evaluations" if training else "reward"])
    if validation.fall_step is None or not training.kept_up:
        return None
    fall, series, onset = validation.since_best, validation.series, validation.fall_step
    trend_verb = "rose" if training.rose else "held"
    return Finding(
        NAME,
        "critical" if fall.after < series.iloc[0] else "warning",
        onset,
        int(series.index[-1]),
        f"From about step {onset}, the validation reward fell from {fall.before:.3g} to "
        f"{fall.after:.3g}, while the training reward {trend_verb}.",
        evidence=[
            f"The 95% CI of the change is {fall.format_interval()}, from {len(series)} "
            "evaluations.",
            f"The training reward went from {training.gain.before:.3g} to "
            f"{training.gain.after:.3g}.",
        ],
        remedies=[
            Remedy({}, "Keep the checkpoint from before the drop, and train on more prompts."),
            Remedy(
                {},
                "Read recent responses with high rewards, and check what the reward function "
                "favors.",
            ),
        ],
        signals=["eval_reward", "reward", "entropy", "response_length"],
    )


RULE = Rule(NAME, "Overfitting", EXPLANATION, check_run, kind="outcome", harm=0.85)
