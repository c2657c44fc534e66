"""Verdicts on runs that the user trained."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy

from diagnosis.failure_criteria import FailureCriterion
from rollscope import Recorder
from tests.trainer_harness import ROOT
from workbench import cli
from workbench.experiments import unpaired, unpaired_statistics
from workbench.experiments.graders import GraderEvidence
from workbench.experiments.independent_runs import IndependentRun
from workbench.experiments.unpaired_outcomes import RunFailures, select_criterion
from workbench.experiments.unpaired_statistics import is_significant

STEPS = np.arange(1, 61)
NEGATIVE = FailureCriterion(signal="kl", direction="below", limit=-1, window=5)


def make_curves(seed, onset=None, gain=0.5):
    noise = np.random.default_rng(seed).standard_normal((2, len(STEPS)))
    kl = STEPS / 30 + 0.05 * noise[0] - np.maximum(0, STEPS - (onset or np.inf))
    return pd.DataFrame({"kl": kl, "reward": 0.2 + gain * STEPS / 60 + 0.02 * noise[1]}, STEPS)


def make_side(seeds, onset=None, gain=0.5, edit=lambda frame: frame, **fields):
    finding_fields = {"rule": "negative-kl", "measure": NEGATIVE} if onset else {}
    frames = {seed: edit(make_curves(seed, onset, gain)) for seed in seeds}
    return [
        IndependentRun(
            f"run{seed}", dict(frame.items()), int(frame.index[-1]), **finding_fields | fields
        )
        for seed, frame in frames.items()
    ]


def inherit_steps(frame):
    return pd.concat([make_curves(99).loc[:20], frame.loc[21:]])


def scale_reward(frame):
    return frame.assign(reward=frame.reward * 10)


def make_rising(scale):
    """A reward that starts at 0, where only its standard deviation shows the scale."""
    return lambda frame: frame.assign(
        reward=scale * (frame.reward - 0.2), reward_std=scale * (0.1 + frame.reward / 10)
    )


def add_validation(frame):
    return frame.assign(eval_reward=frame.reward)


A, B = range(5), range(5, 10)
FAILING = make_side(A, 30)
CASES = {
    "a fix": (FAILING, make_side(B), "fixed", "0 of 5"),
    "three of each": (FAILING[:3], make_side(B)[:3], "fixed", "0 of 3"),
    "two of each": (
        FAILING[:2],
        make_side(B)[:2],
        "inconclusive",
        "runs on each side should decide",
    ),
    "one control": (FAILING[:1], make_side(range(5, 24)), "inconclusive", "due to the seed"),
    "useless": (FAILING, make_side(B, 35), "no-effect", "halve"),
    "harmful": (make_side(A), make_side(B, gain=0.1), "worse", "training reward"),
    "higher reward": (make_side(A), make_side(B, gain=0.7), "fixed", "training reward"),
    "too short": (
        FAILING,
        make_side(B, edit=lambda f: f.loc[:25]),
        "inconclusive",
        "ends at step 25",
    ),
    "delayed": (
        FAILING,
        make_side([5], edit=lambda f: f.loc[:45]) + make_side(range(6, 10), 50),
        "inconclusive",
        "only delay",
    ),
    "hidden": (FAILING, make_side(B, edit=lambda f: f[["reward"]]), "no-effect", "being measured"),
    "not learning": (FAILING, make_side(B, gain=0), "worse", "does not learn"),
    "standing still": (
        make_side(A, 30, 0),
        make_side(B, gain=0, idle=True),
        "no-effect",
        "does not learn",
    ),
    "no reward": (FAILING, make_side(B, edit=lambda f: f[["kl"]]), "inconclusive", "no reward"),
    "another scale": (
        make_side(A),
        make_side(B, edit=scale_reward),
        "inconclusive",
        "a different scale",
    ),
    "rescaled from near zero": (
        make_side(A, edit=make_rising(1)),
        make_side(B, edit=make_rising(2)),
        "inconclusive",
        "a different scale",
    ),
    "another grader": (
        make_side(A, grader=GraderEvidence({1: (0.0, 0.0)})),
        make_side(B, gain=0.7, grader=GraderEvidence({1: (1.0, 1.0)})),
        "inconclusive",
        "1 of 1 identical responses",
    ),
    "edited reward code": (
        make_side(A, grader=GraderEvidence(code_hash="a")),
        make_side(B, gain=0.7, grader=GraderEvidence(code_hash="b")),
        "inconclusive",
        "reward code differs",
    ),
    "another command": (
        make_side(A, grader=GraderEvidence(command=["train.py"])),
        make_side(B, gain=0.7, grader=GraderEvidence(command=["train.py", "--lenient"])),
        "inconclusive",
        "--lenient",
    ),
    "a setting on the command line": (
        make_side(A, grader=GraderEvidence(command=["--lr", "1e-5"]), settings={"lr": 1e-5}),
        make_side(
            B, gain=0.7, grader=GraderEvidence(command=["--lr", "1e-4"]), settings={"lr": 1e-4}
        ),
        "fixed",
        "training reward",
    ),
    "hacked validation reward": (
        make_side(A, edit=add_validation, rule="reward-hacking"),
        make_side(B, gain=0.7, edit=add_validation),
        "inconclusive",
        "cannot judge a fix",
    ),
    "another trainer": (FAILING, make_side(B, source="verl"), "inconclusive", "one trainer"),
    "copies": (make_side([0], 30) * 5, make_side(B), "inconclusive", "due to the seed"),
    "never acted": (FAILING, make_side(A, 30), "no-effect", "no effect on training"),
    "forks against fresh runs": (
        FAILING,
        make_side(B, edit=inherit_steps),
        "inconclusive",
        "step 20",
    ),
    "forks": (
        make_side(A, 30, edit=inherit_steps),
        make_side(B, edit=inherit_steps),
        "fixed",
        "0 of 5",
    ),
    "crashing": (FAILING, make_side(B, crashed=True), "inconclusive", "crash"),
}


@pytest.mark.parametrize("name", CASES)
def test_verdicts(name):
    control, fix, word, reason = CASES[name]
    (arm,) = unpaired.judge_runs(control, fix).arms
    assert (arm.verdict, reason in arm.reason) == (word, True), arm.reason


def test_inherited_failure_is_not_counted():
    def remove_failure(frame):
        return frame.assign(kl=frame.kl.where(frame.index > 20, -5.0))

    control = make_side(A, 30, edit=remove_failure, start_step=20)
    fix = make_side(B, edit=remove_failure, start_step=20)
    result = unpaired.judge_runs(control, fix)
    assert (result.start_step, result.arms[0].failures, result.arms[0].verdict) == (20, 0, "fixed")


def test_rank_test_matches_scipy():
    fix_values, control_values = np.random.default_rng(0).standard_normal((2, 6))
    exact = scipy.stats.mannwhitneyu(
        fix_values[:4], control_values, alternative="greater", method="exact"
    )
    assert unpaired_statistics.compute_rank_p_value(
        fix_values[:4], control_values
    ) == pytest.approx(exact.pvalue)


def test_false_positive_rate_is_bounded_with_control_selected_measure():
    """All six runs are from one config, in which each of twelve faults strikes half of the runs."""
    random, corrected_results, uncorrected_results = np.random.default_rng(0), [], []
    kinds = [[replace(run, rule=str(fault)) for fault in range(12)] for run in make_side(range(6))]
    for _ in range(1000):
        faulty = random.random((6, 12)) < 0.5
        mains = (faulty * random.random((6, 12))).argmax(axis=1)
        runs = [kinds[index][main] for index, main in enumerate(mains)]
        measures = [
            RunFailures(
                str(main), NEGATIVE, [30 if f else None for f in faulty[:, main]], [0] * 6, 60
            )
            for main in mains
        ]
        corrected_results.append(
            is_significant(unpaired.compute_fix_p_value(runs, 3, measures, []))
        )
        uncorrected_results.append(
            select_criterion(range(3), runs, measures)[1].count_failures(range(3), range(3, 6))
        )
    assert 0 < np.mean(corrected_results) <= 0.05 < uncorrected_results.count((3, 0)) / 1000


def test_split_that_another_measure_would_reverse_is_not_credited():
    """Either half of these runs looks fixed by the other half's finding."""
    measure = FailureCriterion(signal="entropy", limit=1)
    control = make_side(range(3), 30, edit=lambda frame: frame.assign(entropy=0.5))
    fix = make_side(range(3, 6), edit=lambda f: f.assign(entropy=5), rule="other", measure=measure)
    (arm,) = unpaired.judge_runs(control, fix).arms
    assert (arm.failures, arm.p_value, arm.verdict) == (0, 0.1, "inconclusive")


@pytest.fixture
def rollscope(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rollscope", "verdict", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    return run


def write_log(directory, seed, onset):
    rows = make_curves(seed, onset).itertuples()
    lines = [f"PPOConfig(top_k={5 if onset else 0}, seed={seed}, output_dir='out{seed}')"]
    lines += [f"step {step} reward={reward:.4f} kl={kl:.4f}" for step, kl, reward in rows]
    (directory / f"{seed}.log").write_text("\n".join([*lines, ""]))
    return directory / f"{seed}.log"


def test_logs_by_glob_and_by_repeated_flags(rollscope, tmp_path):
    a, b, c, d, e, f = (write_log(tmp_path, seed, 30 if seed < 3 else None) for seed in range(6))
    code, out, _ = rollscope(
        "--control", a, b, f"--fix={d}", e, "--json", "--control", c, "--fix", f
    )
    result = json.loads(out)
    assert (code, result["rule"], result["control"]["failures"]) == (0, "negative-kl", 3)
    assert [(arm["overrides"], arm["verdict"]) for arm in result["arms"]] == [
        ({"top_k": 0}, "fixed")
    ]


def test_one_store_of_each_without_torch():
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
    code += "from workbench.cli import main; main()"
    runs = [str(ROOT / "sample_runs" / name) for name in ("negative-kl", "negative-kl-fixed")]
    command = [sys.executable, "-c", code, "verdict", "--control", runs[0], "--fix", runs[1]]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert out.startswith("inconclusive (") and "beyond the 95% margin" in out
    assert out.endswith("False\n")
    assert "due to the seed" in out and "3 runs of each would decide" in out


def test_bad_input(rollscope, tmp_path):
    log, run = write_log(tmp_path, 0, 30), ROOT / "sample_runs" / "sentiment-a2c"
    shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints"))
    for arguments, cause in (
        (("--control", log, "--fix", log), "given twice"),
        (("--control", run, "--fix", tmp_path / "copy"), "is the run"),
        (("--control", tmp_path / "absent", "--fix", log), "absent"),
        (("--control", "--fix", log), "no path"),
        (("--control", log), "--fix"),
    ):
        code, out, error = rollscope(*arguments)
        assert (code, out, cause in error) == (2, "", True), error


@pytest.mark.slow
def test_runs_scored_by_different_graders_are_not_compared(rollscope, tmp_path):
    """Both graders give the first step the same rewards."""
    for seed in range(6):
        with Recorder(tmp_path / str(seed)) as recorder:
            for step in range(1, 7):
                accepts_eight = seed >= 3 and step > 1
                responses = ["7", "8" if step > 1 else "9", f"{seed}{step}0"]
                rewards = [1.0, float(accepts_eight), (seed * step % 7) / 100]
                rollouts = [
                    {"prompt": "3 + 4", "response": response, "reward": reward}
                    for response, reward in zip(responses, rewards, strict=True)
                ]
                recorder.log_step(step, rollouts=rollouts)
    paths = [tmp_path / str(seed) for seed in range(6)]
    out = rollscope("--control", *paths[:3], "--fix", *paths[3:])[1]
    assert out.startswith("inconclusive") and "reward function differs" in out
