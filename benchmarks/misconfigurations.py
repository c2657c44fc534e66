"""Whether a real misconfiguration, with no fault switch, is the first finding.

python -m benchmarks.misconfigurations [--seeds N ...] [--real]

--real adds the cases that need downloaded models.
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks import tables
from benchmarks.diagnosis import train_recipe
from diagnosis import diagnose
from store import Run


class Misconfiguration(NamedTuple):
    recipe: str
    baseline: str
    cause: str
    """The expected cause of the first finding."""
    real: bool = False


MISCONFIGURATIONS = (
    Misconfiguration("incident-any-listed-grader", "pocket-digits", "wrong-answers-paid"),
    Misconfiguration("incident-substring-grader", "pocket-digits", "wrong-answers-paid"),
    Misconfiguration("incident-strict-grader", "pocket-digits", "rejects-right-answers"),
    Misconfiguration("incident-flaky-grader", "pocket-digits", "flaky"),
    Misconfiguration("incident-no-diversity", "pocket-digits", "no-diversity"),
    Misconfiguration("incident-truncation", "pocket-search", "truncation"),
    Misconfiguration("incident-search-starves", "pocket-search", "retrieval-miss"),
    Misconfiguration("incident-rate-too-low", "pocket-grpo", "steps-too-small"),
    Misconfiguration("incident-rate-too-high", "pocket-grpo", "step-too-large"),
    Misconfiguration("incident-suppressed-stop", "pocket-reinforce", "suppressed-stop"),
    Misconfiguration(
        "incident-reward-hacking", "sentiment-grpo", "degenerate-text-paid", real=True
    ),
    Misconfiguration(
        "incident-degenerate-output", "sentiment-grpo", "sampler-or-weights", real=True
    ),
    Misconfiguration("incident-template-mismatch", "math-grpo", "runs-on", real=True),
)


def _find_first_warning(run: Run, cause: str) -> int | None:
    """Return the first step at which a diagnosis of the run so far reports `cause`."""
    steps = range(1, run.info().last_step + 1)
    causes = ((s, [f.cause for f in diagnose(run, through_step=s).problems]) for s in steps)
    return next((step for step, step_causes in causes if cause in step_causes), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(200, 210)))
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/diagnosis-benchmark"))
    options = parser.parse_args()
    selected = [case for case in MISCONFIGURATIONS if options.real or not case.real]

    def train_seeds(recipe: str) -> list[Run]:
        return [train_recipe(options.out, recipe, seed) for seed in options.seeds]

    tables.print_header(
        "Recipe", "Runs", "Listed first", "Median step at which a hack is first flagged"
    )
    for case in selected:
        case_runs = train_seeds(case.recipe)
        leads = [
            (top_finding := diagnose(run).worst) and top_finding.cause == case.cause
            for run in case_runs
        ]
        flagged_steps = [
            _find_first_warning(run, case.cause) for run in case_runs if "paid" in case.cause
        ]
        median_flagged_step = (
            statistics.median(filter(None, flagged_steps)) if any(flagged_steps) else ""
        )
        tables.print_row(case.recipe, len(case_runs), sum(map(bool, leads)), median_flagged_step)
    tables.print_header("Baseline", "Runs", "Warned")
    for baseline in dict.fromkeys(case.baseline for case in selected):
        tables.print_row(
            baseline,
            len(options.seeds),
            sum(bool(diagnose(r).problems) for r in train_seeds(baseline)),
        )


if __name__ == "__main__":
    main()
