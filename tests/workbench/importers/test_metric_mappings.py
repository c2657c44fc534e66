"""The meaning of other trainers' metrics, and the settings that a suggested fix must name."""

import pytest

from diagnosis.evidence import Evidence
from diagnosis.external_remedies import adapt_finding
from diagnosis.findings import Finding, Remedy
from tests.workbench.importers import logs

ACTOR = "actor_rollout_ref.actor"
FILLER = {f"other{number}": 0 for number in range(100)}


def _make_verl_log(actor=None, **sections):
    """Return a log with a complete config, as verl prints it."""
    config = {"actor_rollout_ref": {"actor": actor}, "data": FILLER, **sections}
    return (f"{config}\n" if actor else "") + logs.make_verl_log([1, 2])


def _translate_overrides(run, **overrides):
    remedy = Remedy({key.replace("__", "."): value for key, value in overrides.items()}, "why")
    finding = Finding("no-update", "warning", 1, 1, "", remedies=[remedy])
    return adapt_finding(finding, Evidence(run)).remedies[0].overrides


@pytest.mark.parametrize(
    ("log", "signal_name", "source_name"),
    [
        (_make_verl_log(), {"optimizer__max_grad_norm": 0.2}, {f"{ACTOR}.optim.clip_grad": 0.2}),
        (
            _make_verl_log({"grad_clip": 1, "optim": {"clip_grad": 1}}),
            {"optimizer__max_grad_norm": 0.2},
            {f"{ACTOR}.optim.clip_grad": 0.2},
        ),
        (
            _make_verl_log({"grad_clip": 1}),
            {"optimizer__max_grad_norm": 0.2},
            {f"{ACTOR}.grad_clip": 0.2},
        ),
        (
            _make_verl_log(),
            {"loss__clip": 0.1},
            {f"{ACTOR}.clip_ratio_low": 0.1, f"{ACTOR}.clip_ratio_high": 0.1},
        ),
        (_make_verl_log({"clip_ratio": 0.2}), {"loss__clip": 0.1}, {f"{ACTOR}.clip_ratio": 0.1}),
        (
            _make_verl_log({"use_kl_loss": False}),
            {"kl__coef": 0.01},
            {f"{ACTOR}.kl_loss_coef": 0.01, f"{ACTOR}.use_kl_loss": True},
        ),
        (
            _make_verl_log({"use_kl_loss": True}),
            {"kl__coef": 0.01},
            {f"{ACTOR}.kl_loss_coef": 0.01},
        ),
        (
            _make_verl_log({"use_kl_loss": False}, algorithm={"use_kl_in_reward": True}),
            {"kl__coef": 0.01},
            {"algorithm.kl_ctrl.kl_coef": 0.01},
        ),
        (_make_verl_log(), {"filter__max_rounds": 20}, {}),
        (
            logs.make_verl_log([1, 2], train__num_gen_batches=2),
            {"filter__max_rounds": 20},
            {"algorithm.filter_groups.max_num_gen_batches": 20},
        ),
        (
            logs.make_slime_log([1, 2]),
            {"kl__coef": 0.01},
            {"--kl-loss-coef": 0.01, "--use-kl-loss": True},
        ),
        (logs.make_slime_log([1, 2]), {"memory__micro_batch": 1}, {"--micro-batch-size": 1}),
        (
            logs.make_openrlhf_log([1, 2]),
            {"memory__micro_batch": 1, "memory__sampler_share": 0.5},
            {"--train.micro_batch_size": 1, "--vllm.gpu_memory_utilization": 0.5},
        ),
        (logs.openrlhf_bars([1, 2]), {"memory__micro_batch": 1}, {"--micro_train_batch_size": 1}),
    ],
    ids=lambda value: next(iter(value), "none") if isinstance(value, dict) else "",
)
def test_suggested_fix_names_the_effective_settings(imported, log, signal_name, source_name):
    assert _translate_overrides(imported(log), **signal_name) == source_name


def test_disabled_kl_coefficient_is_zero(imported):
    run = imported(_make_verl_log({"use_kl_loss": False, "kl_loss_coef": 0.001}))

    assert run.info().config["kl"]["coef"] == 0


@pytest.mark.parametrize("parts", [{}, {"timing_s__gen": 20.0, "timing_s__update_actor": 9.0}])
@pytest.mark.parametrize(("logged", "testing"), [(30.0, 200.0), (30.0, 12.0), (42.0, 12.0)])
def test_verls_step_time_leaves_out_validation_once(imported, parts, logged, testing):
    validation_log = logs.make_verl_log(
        [3], timing_s__step=logged, timing_s__testing=testing, **parts
    )
    run = imported(logs.make_verl_log([1, 2], **parts) + validation_log)

    assert run.curve("step_seconds") == {1: 30, 2: 30, 3: 30}


def test_areals_share_of_longest_sequences_is_no_truncation(imported):
    rows = [{"step": 1, "ppo_actor/task_reward/avg": 0.5, "ppo_actor/no_eos_ratios/avg": 0.25}]

    assert list(imported(logs.format_jsonl(rows), "stats.jsonl").signals()) == ["reward"]


def test_rloo_config_implies_k1_estimator(imported):
    config = "RLOOConfig(\nnum_generations=4,\nnormalize_advantages=False,\nbeta=0.05,\n)\n"

    assert imported(config + logs.make_trl_log([1, 2])).info().config["kl"]["estimator"] == "k1"
    assert imported(logs.make_trl_log([1, 2])).info().config["kl"]["estimator"] == "k3"
