"""Four ablation studies on the tiny test model, through sweeps and experiments.

Jobs run in this process, since importing torch takes longer than a run. Each study leaves a
directory that the Experiments and Compare pages open.
"""

import argparse
from pathlib import Path

from benchmarks.diagnosis_ground_truth import train_or_load
from benchmarks.tables import print_header, print_row
from diagnosis import diagnose
from diagnosis.failure_criteria import FailureCriterion
from store import Run
from workbench.analysis import comparison, run_results
from workbench.experiments import design, paired, statistics, verdicts
from workbench.jobs import job_set, launch_specs, sweep

PADDING = "faults.score_padding_after_eos"
PPO_WITH_BUG = f"pocket-ppo {PADDING}=true kl.coef=0.5 optimizer.lr=2e-3 loss.value_coef=0.1"
A2C = (
    "pocket-ppo batch.groups=5 advantage.lam=1 kl.coef=0.05 loss.value_clip=inf "
    "optimizer.name=rmsprop optimizer.lr=7e-3 optimizer.eps=1e-5 optimizer.max_grad_norm=null"
)
FILTERS = (
    "filter.strategy=top_p filter.value=1.0 | filter.strategy=top_k filter.value=0.25 | "
    "filter.strategy=top_p filter.value=0.9"
)


def run_flaky_study(out: Path) -> None:
    """Test the true fix, a placebo and a zero learning rate on a seed-dependent failure."""
    arms = [f"{PADDING}=false", "optimizer.betas=[0.89,0.999]", "optimizer.lr=0"]
    _run_experiment(out, PPO_WITH_BUG, "negative-kl", arms, seeds=30)


def run_padding_study(out: Path) -> None:
    """Train 10 seeds of sentiment PPO, with and without scoring padding tokens."""
    negative = FailureCriterion(signal="kl", direction="below", limit=-1, window=5)
    _run_sweep(out, PPO_WITH_BUG, f"{PADDING}=true,false", 10, negative)


def run_a2c_study(out: Path) -> None:
    """Compare A2C with PPO's settings and three candidate fixes."""
    ppo = "optimizer.name=adamw optimizer.lr=1e-3 batch.groups=32 batch.epochs=2 advantage.lam=0.95"
    arms = [ppo, "optimizer.max_grad_norm=1", "batch.groups=32", "loss.clip=0.05"]
    _run_experiment(out, A2C, "kl-runaway", arms, seeds=8)


def run_filter_study(out: Path) -> None:
    """Compare RAGEN's three rollout filters on the search task."""
    zero_variance = FailureCriterion(signal="zero_advantage_fraction", limit=0.75, window=5)
    _run_sweep(out, "pocket-search batch.groups=16 batch.group_size=8", FILTERS, 5, zero_variance)


def _run_experiment(out: Path, setup: str, rule: str, arms: list[str], seeds: int) -> None:
    """Run an experiment whose parent is the first seed with a finding of `rule`."""
    parents = (
        train_or_load(out / f"parent-{seed}", *setup.split(), f"seed={seed}") for seed in range(20)
    )
    parent = next(p for p in parents if rule in [f.rule for f in diagnose(p).problems])
    if not (out / "arms").exists():
        plan = design.plan_experiment(
            parent, [design.parse_arm(arm, parent) for arm in arms], seeds, rule, step=0
        )
        design.create_experiment(out / "arms", parent, plan, job_set.Resources())
    _train_jobs(out / "arms")
    verdict = paired.conclude_experiment(out / "arms")
    print(f"A run fails if {verdict.measure}.\n")
    print_header("Arm", "Failed", "Validation reward", "Verdict")
    control = verdict.control
    print_row(
        "Control",
        f"{control.failures} of {control.runs}",
        verdicts.format_interval(control.held_out_reward),
        "",
    )
    for arm in verdict.arms:
        counts = f"{arm.failures} of {arm.runs}"
        reward = verdicts.format_interval(arm.held_out_reward)
        print_row(
            f"`{design.format_overrides(arm.overrides)}`",
            counts,
            reward,
            f"`{arm.verdict}`. {arm.reason}",
        )


def _run_sweep(out: Path, setup: str, axis: str, seeds: int, measure: FailureCriterion) -> None:
    if not out.exists():
        recipe, *fixed_overrides = setup.split()
        jobs = sweep.expand_grid(
            launch_specs.create_new_run_template(recipe),
            fixed_overrides,
            [axis],
            list(range(1, seeds + 1)),
        )
        job_set.create_job_set(out, jobs, job_set.Resources())
    runs = _train_jobs(out)
    print(f"A run fails if {measure.format_condition()}.\n")
    print_header("Settings", "Outcome", "Validation reward", "Groups kept")
    properties = {name: comparison.read_properties(run) for name, run in runs.items()}
    for label, names in comparison.group_by_config(properties).items():
        curves = [runs[name].signals() for name in names]
        reward = statistics.compute_mean_interval(
            [signals["eval_reward"].iloc[-1] for signals in curves]
        )
        kept_fraction = sum(signals["kept_fraction"].mean() for signals in curves) / len(curves)
        results = [
            run_results.classify_by_criterion(
                runs[name].info(), diagnose(runs[name]), signals, measure
            )
            for name, signals in zip(names, curves, strict=True)
        ]
        print_row(
            f"`{label}`",
            run_results.format_counts(results),
            verdicts.format_interval(reward),
            f"{kept_fraction:.0%}",
        )


def _train_jobs(path: Path) -> dict[str, Run]:
    return {
        job.name: train_or_load(path / job.name, *job.arguments)
        for job in job_set.read_job_set(path).jobs
    }


def main() -> None:
    studies = {
        "flaky": run_flaky_study,
        "padding": run_padding_study,
        "a2c": run_a2c_study,
        "filters": run_filter_study,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--out", type=Path, default=Path("runs/studies"))
    options = parser.parse_args()
    studies[options.study](options.out / options.study)


if __name__ == "__main__":
    main()
