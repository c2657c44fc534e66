"""An experiment's design, which is saved before any arm runs."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diagnosis import Finding, Thresholds
from diagnosis.failure_criteria import NON_FINITE, FailureCriterion
from diagnosis.rules import BY_NAME
from rollscope import InputError
from rollscope.records import get_utc_now
from rollscope.trees import flatten_tree
from rollscope_core.mixture_keys import get_base_key
from store import Run
from trainer.config import (
    build_config,
    diff_configs,
    format_override,
    get_last_launch,
    parse_overrides,
    resolve_fork,
)
from workbench.analysis.fault_fixes import diagnose_with_fault_fixes
from workbench.experiments import decision, recorded_settings, statistics
from workbench.jobs import job_set, launch_specs
from workbench.jobs.backends import get_backend
from workbench.jobs.job_set import Job, Resources, VersionedDocument
from workbench.jobs.secret_settings import reject_varying_secrets
from workbench.recording import fork_launcher

FILE = "experiment.json"
DEFAULT_SEEDS = 10
_HOLDOUT_PROMPTS = 64
_FIXED_FOR_ALL = (
    "seed",
    "steps",
    "data.epochs",
    "data.holdout",
    "data.eval_",
    "eval.",
    "guards.on_",
)
_COMMON = {
    **dict.fromkeys(f"{s}.every_{u}" for s in ("eval", "checkpoint") for u in ("steps", "epochs")),
    "eval.at_start": True,
    "gradients.spike_budget_gb": 0,
    "guards.on_warning": "none",
    "guards.on_critical": "none",
    "wandb.mode": "disabled",
}


class ExperimentDesign(VersionedDocument):
    created: str
    parent_run_id: str
    parent_name: str
    rule: str | None
    measure: FailureCriterion
    start_step: int
    last_step: int
    seeds: list[int]
    arms: list[dict[str, Any]]
    """Each arm's overrides, without the control."""
    common: dict[str, Any]
    notes: list[str]
    code: list[str]
    """The user's Python that the arms run."""
    added_seeds: int = 0
    """The number of seeds, at the end of `seeds`, that were added after it began."""
    recorded: bool = False
    """Whether the parent is an external trainer's run, so overrides use that trainer's keys."""
    held_out: bool = True
    """Whether the parent has a validation reward. If not, the training reward is used."""
    inherits_eval_reward: bool = False
    """The parent has an `eval.reward`, whose recorded code scores every arm."""

    @property
    def by_reward(self) -> bool:
        """Whether arms are compared by validation reward, since no signal shows the failure."""
        return self.rule not in BY_NAME or BY_NAME[self.rule].judged_by_reward

    @property
    def has_shared_grader(self) -> bool:
        """Whether one reward function scores every arm's validation rollouts."""
        return self.inherits_eval_reward or bool(self.common.get("eval.reward"))

    @property
    def reward_problem(self) -> str | None:
        """Why no available reward can judge the arms, and how to provide one."""
        advice = (
            "Fix the reward in your script, record both sides with a validation metric from a "
            "correct grader, and compare those."
            if self.recorded
            else "Add eval.reward=MODULE:NAME to an arm, or test a corrected reward.function. "
            "That function then scores every arm."
        )
        return decision.explain_untrusted_reward(self.rule, self.has_shared_grader, advice)

    def list_warnings(self) -> list[str]:
        """Return the reasons, known in advance, why the experiment may not reach a verdict."""
        messages, fewest = [], statistics.compute_min_seeds(len(self.arms))
        if len(self.seeds) < fewest:
            messages.append(
                f"Too few seeds to show a fix: that takes at least {fewest}, and this has "
                f"{len(self.seeds)}. You can add seeds later."
            )
        if self.reward_problem:
            messages.append(self.reward_problem)
        elif self.by_reward and not all(
            decision.is_reward_unchanged(arm, self.has_shared_grader) for arm in self.arms
        ):
            messages.append("An arm changes the reward, so it cannot be compared with the control.")
        return messages

    def get_job_name(self, arm: int, seed: int) -> str:
        """Return the run name of `arm` on `seed`. Arm 0 is the control."""
        return f"{f'arm{arm}' if arm else 'control'}-seed{seed}"


def parse_arm(text: str, run: Run) -> dict[str, Any]:
    backend = get_backend(run)
    try:
        return backend.parse_overrides(shlex.split(text))
    except ValueError as error:
        raise InputError(f"Cannot read an arm: {error}. Write key=value key=value.") from error


def plan_experiment(
    run: Run,
    arms: Sequence[dict[str, Any]],
    seeds: int,
    rule: str | None = None,
    step: int | None = None,
    last_step: int | None = None,
    secrets: Sequence[str] = (),
    thresholds: Sequence[str] = (),
) -> ExperimentDesign:
    """Design an experiment on `run`. By default it tests the top finding's first suggested fix,
    from the last checkpoint before the onset.

    `secrets` are the run's redacted settings. The design does not store them.
    """
    info = run.info()
    backend = get_backend(run)
    backend.require_trainer("an experiment")
    finding = _select_finding(run, rule, thresholds)
    remedies = (
        [remedy.overrides for remedy in finding.remedies if remedy.overrides] if finding else []
    )
    if not (arms := list(arms) or remedies[:1]):
        raise InputError(
            "The run has no finding with a suggested fix. Name a change to test, as key=value."
        )
    clean = (finding.clean_checkpoint or 0) if finding else info.fork_step or 0
    max_step = max(clean if step is None else step, backend.list_start_steps()[0])
    start = max(backend.find_start_step(max_step), info.fork_step or 0)
    last_step = last_step or max(info.last_step, start + 1)
    if info.recorded:
        common, notes = recorded_settings.build_common_settings(run, arms, start, last_step)
        seed, code = recorded_settings.get_parent_seed(run), fork_launcher.list_untrusted_code(run)
    else:
        common, notes, code = _build_common_settings(run, arms, start, last_step, secrets)
        arms = [{key: value for key, value in arm.items() if key != "eval.reward"} for arm in arms]
        seed = build_config(info.config).seed
    if finding and start >= finding.onset_step:
        notes.append(f"Step {start} is not before the onset, so the arms start out affected.")
    by_reward = finding is None or BY_NAME[finding.rule].judged_by_reward
    if finding is None:
        notes.append("The run has no finding, so the arms are judged by validation reward.")
    return ExperimentDesign(
        created=f"{get_utc_now():%Y-%m-%d %H:%M:%S}",
        parent_run_id=info.run_id,
        parent_name=info.name,
        rule=finding.rule if finding else None,
        measure=BY_NAME[finding.rule].build_criterion(finding, run.signals())
        if finding and not by_reward
        else NON_FINITE,
        start_step=start,
        last_step=last_step,
        # The parent's seed is known to fail, so including it would favor any change.
        seeds=[seed + offset for offset in range(1, seeds + 1)],
        arms=arms,
        common=common,
        notes=notes,
        code=code,
        recorded=info.recorded,
        inherits_eval_reward=not info.recorded
        and decision.has_separate_grader(flatten_tree(info.config)),
        held_out=not info.recorded or recorded_settings.has_validation_reward(run),
    )


def _build_common_settings(
    run: Run, arms: Sequence[dict[str, Any]], start: int, last_step: int, secrets: Sequence[str]
) -> tuple[dict[str, Any], list[str], list[str]]:
    """Return the settings common to all arms of a native run, notes, and the code that they run."""
    config, common, notes = run.info().config, _COMMON | {"steps": last_step}, []
    if not get_last_launch(run).get("held_out_prompts"):
        common["data.holdout"] = _HOLDOUT_PROMPTS
        notes.append("The run has no validation set, so every arm holds out some of its prompts.")
    requested = {arm["eval.reward"] for arm in arms if arm.get("eval.reward")}
    if len(requested) > 1:
        raise InputError(f"eval.reward must be the same in every arm, not {sorted(requested)}.")
    settings = flatten_tree(config)
    inherited_grader = settings["eval.reward"] if decision.has_separate_grader(settings) else None
    new_rewards = (arm["reward.function"] for arm in arms if arm.get("reward.function"))
    if grader := next(iter(requested), None) or inherited_grader or next(new_rewards, None):
        # A setting that is given again runs its current code.
        if requested or not inherited_grader:
            common["eval.reward"] = grader
        notes.append(f"Validation rollouts are scored by {grader}, in the control too.")
    shared_settings, configs = common | parse_overrides(secrets), []
    for arm in [{}, *arms]:
        if fixed_keys := [
            key
            for key in arm
            if get_base_key(key).startswith(_FIXED_FOR_ALL) and key != "eval.reward"
        ]:
            raise InputError(f"{fixed_keys[0]} must be the same in every arm. Leave it out.")
        reject_varying_secrets(as_arguments(arm))
        launch_specs.require_trainable(
            resolved_config := resolve_fork(config, shared_settings | arm, start)
        )
        if any(not diff_configs(other, resolved_config.config) for other in configs[1:]):
            raise InputError(
                f"The arm '{format_overrides(arm)}' repeats an earlier one. Remove it."
            )
        names_code = arm.keys() & resolved_config.config.code_settings.keys() - {"eval.reward"}
        if configs and not names_code and not diff_configs(configs[0], resolved_config.config):
            notes.append(f"{format_overrides(arm) or 'An empty arm'} is the run's current config.")
        configs.append(resolved_config.config)
    return (
        common,
        notes,
        list(dict.fromkeys(name for arm_config in configs for name in arm_config.named_code)),
    )


def create_experiment(
    path: Path,
    run: Run,
    design: ExperimentDesign,
    resources: Resources,
    secrets: Sequence[str] = (),
) -> None:
    fork = get_backend(run).build_experiment_arguments(design.start_step, design.last_step)
    jobs = [
        Job(
            name=design.get_job_name(number, seed),
            arguments=[*fork, *secrets, *as_arguments(design.common | arm | {"seed": seed})],
        )
        for seed in design.seeds
        for number, arm in enumerate([{}, *design.arms])
    ]
    job_set.create_job_set(path, jobs, resources, (FILE, design), code=design.code)


def add_seeds(path: Path, count: int) -> None:
    """Add `count` seeds to every arm. The next verdict pools them with the earlier seeds."""
    plan = job_set.read_job_set(path)
    if not (path / FILE).exists():
        raise InputError(f"{path} is a sweep. Only an experiment takes more seeds.")
    if job_set.has_live_queue(path):
        raise InputError(f"A queue is still working on {path}. Add seeds when it has ended.")
    design, is_trusted = ExperimentDesign.load_json(path / FILE), plan.is_signed_by_user()
    seeds = range(max(design.seeds) + 1, max(design.seeds) + 1 + count)
    width = len(design.arms) + 1
    job_set.check_size(width * (len(design.seeds) + count))
    plan.jobs = plan.jobs[: width * len(design.seeds)] + [
        Job(name=design.get_job_name(arm, seed), arguments=[*job.arguments[:-1], f"seed={seed}"])
        for seed in seeds
        for arm, job in enumerate(plan.jobs[:width])
    ]
    (plan.copy_with_signature() if is_trusted else plan).save_json(path / job_set.JOB_SET_FILE)
    design.seeds += seeds
    design.added_seeds += count
    design.save_json(path / FILE)


def format_overrides(arm: dict[str, Any]) -> str:
    return shlex.join(as_arguments(arm))


def as_arguments(settings: dict[str, Any]) -> list[str]:
    return [format_override(key, value) for key, value in settings.items()]


def _select_finding(run: Run, rule: str | None, thresholds: Sequence[str]) -> Finding | None:
    problems = diagnose_with_fault_fixes(run, Thresholds.parse(thresholds)).problems
    finding = next((f for f in problems if rule in (None, f.rule)), None)
    if rule and finding is None:
        rule_names = ", ".join(f.rule for f in problems) or "none"
        raise InputError(f"The run has no finding '{rule}'. Its findings: {rule_names}.")
    return finding
