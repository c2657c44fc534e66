"""The learning rate after a resume, in verl-style logs and in a real TRL run."""

import math

import pytest

from diagnosis.rules import BY_NAME
from store import Run
from tests.diagnosis.signals import get_finding
from workbench.cli.import_command import open_run_or_log

RULE = "ignored-rate"


def format_launch_log(lr, rates, after=0, total=100, announced=True, **optim):
    config = {
        "actor_rollout_ref": {"actor": {"optim": {"lr": lr, **optim}}},
        "trainer": {"total_training_steps": total},
    }
    lines = [repr(config)]
    lines += [f"Resuming, setting global step to {after}"] if after and announced else []
    for step, rate in enumerate(rates, after + 1):
        lines.append(f"step:{step} - actor/lr:{rate} - actor/pg_loss:0.1 - critic/score/mean:0.5")
    return "\n".join([*lines, ""])


def compute_cosine_schedule(peak, steps):
    return [peak * (1 + math.cos(math.pi * step / 100)) / 2 for step in steps]


CONSTANT, COSINE = {"lr_scheduler_type": "constant"}, {"lr_scheduler_type": "cosine"}
WARM = CONSTANT | {"lr_warmup_steps": 40}
HIGHER, LOWER = ("warning", "kept-higher-rate"), ("warning", "kept-lower-rate")
LOGS = {
    "only the resumed part": (format_launch_log(1e-6, [1e-4] * 3, 20, announced=False), HIGHER),
    "a raised rate": (format_launch_log(1e-4, [1e-6] * 3, 20, **CONSTANT), LOWER),
    "decayed below the new rate": (
        format_launch_log(1e-5, compute_cosine_schedule(1e-4, range(86, 90)), 85, **COSINE),
        HIGHER,
    ),
    "an unknown schedule that goes on": (
        format_launch_log(1e-6, [8e-7] * 3) + format_launch_log(1e-5, [7.9e-7] * 3, 3),
        LOWER,
    ),
    "the first step alone": (
        format_launch_log(1e-6, [1e-4, 1e-6, 1e-6], 20, **CONSTANT),
        ("info", HIGHER[1]),
    ),
    "applied": (
        format_launch_log(1e-4, [1e-4] * 3, **CONSTANT) + format_launch_log(1e-6, [1e-6] * 3, 3),
        None,
    ),
    "decay": (
        format_launch_log(1e-4, compute_cosine_schedule(1e-4, range(96, 101)), 95, **COSINE),
        None,
    ),
    "warm-up": (format_launch_log(1e-4, [1e-4 * n / 40 for n in (4, 5, 6)], 3, **WARM), None),
    "warm-up anew": (format_launch_log(1e-4, [1e-4 * n / 40 for n in (1, 2, 3)], 60, **WARM), None),
    "an unknown decay": (format_launch_log(1e-4, [1e-6] * 3, 20), None),
    "rounded": (format_launch_log(6e-4, [0.001] * 3, 20, **CONSTANT), None),
    "never resumed": (format_launch_log(1e-6, [1e-4] * 3, **CONSTANT), None),
}


@pytest.mark.parametrize("name", LOGS)
def test_logs(name, tmp_path):
    text, expected = LOGS[name]
    (tmp_path / "train.log").write_text(text)
    with open_run_or_log([tmp_path / "train.log"]) as run:
        finding = get_finding(run, RULE)
    assert (finding and (finding.severity, finding.cause)) == expected


def test_real_verl(shared):
    with open_run_or_log([shared / "verl-on-cpu/output/resume"]) as run:
        finding, signals = get_finding(run, RULE), run.signals()
    assert (finding.onset_step, finding.restart_step, finding.cause) == (4, 3, "kept-higher-rate")
    assert (
        "rollscope fork" in finding.remedies[0].why and "load_contents" in finding.remedies[1].why
    )
    measure = BY_NAME[RULE].build_criterion(finding, signals)
    assert (
        measure.flag_failing_steps(signals["lr"]).any()
        and not measure.flag_failing_steps(signals["lr"] / 100).any()
    )


@pytest.mark.long
def test_real_trl(tiny_model, tmp_path):
    from rollscope.trl import RollscopeCallback
    from tests.workbench.importers.test_callback import _create_trainer

    _create_trainer(tiny_model, tmp_path, max_steps=2).train()
    onsets = {}
    for rate in (0.01, 0.0001):
        trainer = _create_trainer(tiny_model, tmp_path, max_steps=4, save_strategy="no")
        trainer.args.learning_rate = rate
        trainer.add_callback(RollscopeCallback(trainer, tmp_path / str(rate)))
        trainer.train(resume_from_checkpoint=str(tmp_path / "trl/checkpoint-2"))
        finding = get_finding(Run(tmp_path / str(rate)), RULE)
        onsets[rate] = finding and (finding.severity, finding.last_step)
    assert onsets == {0.01: None, 0.0001: ("warning", 4)}
