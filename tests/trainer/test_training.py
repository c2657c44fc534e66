"""Training behavior and recorded values, asserted on the store."""

import json
import math

import numpy as np
import pytest
from pytest import approx

from rollscope.signals.definitions import SIGNALS
from store import Run
from tests.trainer_harness import GRPO, PPO, load_tensors, read_column, read_history
from trainer.optimization import algorithm
from trainer.run import main

ALGORITHMS = {
    "ppo": PPO,
    "grpo": GRPO,
    "a2c": "critic.kind=head advantage.whiten=batch optimizer.name=rmsprop optimizer.lr=0.001 "
    "loss.value_clip=inf",
    "separate-critic": "critic.kind=separate critic.optimizer.lr=0.001 advantage.whiten=minibatch",
    "rloo-lora": "advantage.baseline=leave_one_out model.lora.rank=4 optimizer.lr=0.02",
    "decoupled-bf16": f"{GRPO} model.dtype=bfloat16 model.gradient_checkpointing=true "
    "loss.behaviour_weight=truncate loss.behaviour_cap=2 loss.entropy_coef=0.001",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "grpo" else pytest.mark.long) for name in ALGORITHMS],
)
def test_reward_increases(train, name):
    run = train(f"{ALGORITHMS[name]} steps=25")
    reward = run.signals()["reward"]
    assert reward.iloc[-3:].mean() > reward.iloc[:3].mean() + 0.3
    assert set(run.signals()) - set(SIGNALS) == {"reward/letters", "reward/length"}
    assert run.info().status == "finished"


@pytest.mark.parametrize("settings", [PPO, GRPO])
def test_recorded_numbers_agree_with_each_other(trained, settings):
    run = trained(settings)
    tokens, signals = run.query("FROM tokens"), run.signals()
    assert (
        tokens[["logp_sampler", "logp_old", "logp_ref", "entropy", "advantage"]]
        .notna()
        .all(axis=None)
    )
    assert tokens.value.notna().all() if settings == PPO else tokens.value.isna().all()
    np.testing.assert_allclose(tokens.logp_sampler, tokens.logp_old, atol=1e-4)
    assert tokens.kl[tokens.step == 1].abs().max() < 1e-5 < tokens.kl.abs().max()
    summed_kl = tokens.groupby(["step", "rollout_id"]).kl.sum().groupby("step").mean()
    np.testing.assert_allclose(signals["kl"], summed_kl, atol=1e-5)
    rollouts = run.query("FROM rollouts ORDER BY rollout_id")
    assert rollouts.rollout_id.tolist() == list(range(4 * 16))
    assert (rollouts.policy_version == rollouts.step - 1).all()
    np.testing.assert_allclose(signals["reward"], rollouts.groupby("step").reward.mean())
    text = tokens.sort_values("position").groupby("rollout_id").text.sum()
    assert text.str.removesuffix("<eos>").tolist() == rollouts.response.tolist()
    parts = read_column(
        run, "SELECT sum(value) FROM reward_components GROUP BY rollout_id ORDER BY rollout_id"
    )
    assert parts == approx(rollouts.reward.tolist())
    seconds = (
        "SELECT sum(seconds) FROM timings WHERE phase <> 'checkpoint' GROUP BY step ORDER BY step"
    )
    assert read_column(run, seconds) == approx(signals["step_seconds"].tolist())
    norms = run.query(
        "SELECT any_value(u.grad_norm) AS whole, sqrt(sum(g.grad_norm ** 2)) AS parts "
        "FROM updates u JOIN grad_norms g USING (step, update_index) GROUP BY step, update_index"
    )
    np.testing.assert_allclose(norms.whole, norms.parts)
    assert signals["peak_memory_bytes"].min() > 1e8
    attempt = run.rows("FROM attempts")[0]
    assert "torch" in json.loads(attempt["versions"]) and json.loads(attempt["hardware"])["cores"]


def test_ppo_advantages_follow_from_the_recorded_tokens(train):
    run = train("critic.kind=head kl.coef=0.5 advantage.lam=0 steps=2")
    errors = read_column(
        run,
        """SELECT abs(t.advantage - (
               -0.5 * t.kl - t.value
               + coalesce(lead(t.value) OVER (PARTITION BY rollout_id ORDER BY position), r.score)))
           FROM tokens t JOIN rollouts r USING (step, rollout_id)""",
    )
    assert max(errors) < 1e-5


def test_kl_coefficient_adapts(train):
    run = train("kl.coef=0.1 kl.target=100 kl.horizon=32 advantage.whiten=batch steps=3")
    assert run.signals()["kl_coef"].tolist() == approx([0.1, 0.09, 0.081])


def test_minibatches_cover_the_batch_in_each_epoch(train):
    schedule = "optimizer.schedule.name=linear optimizer.schedule.unit=update optimizer.lr=0.006"
    run = train(f"{GRPO} {schedule} steps=1 batch.minibatch_size=6 batch.epochs=2")
    updates = run.rows("FROM updates ORDER BY update_index")
    assert [len(update["rollout_ids"]) for update in updates] == [6, 6, 4] * 2
    assert sorted(i for update in updates[3:] for i in update["rollout_ids"]) == list(range(16))
    assert updates[0]["rollout_ids"] != updates[3]["rollout_ids"]
    assert [update["lr"] for update in updates] == approx(
        [0.006, 0.005, 0.004, 0.003, 0.002, 0.001]
    )


def test_clipping_bounds_the_gradient_but_not_its_record(train):
    run = train(f"{GRPO} steps=1 optimizer.max_grad_norm=0.01")
    moments = [value for name, value in load_tensors(run).items() if name.endswith("/exp_avg")]
    assert math.sqrt(sum((value**2).sum() for value in moments)) == approx(0.1 * 0.01, rel=1e-3)
    assert run.signals()["grad_norm"].item() > 0.1


def test_non_finite_update_never_reaches_weights(train):
    run = train("reward.scale=1e38 reward.bias=100 steps=2")
    assert read_column(run, "SELECT applied OR isfinite(grad_norm) FROM updates") == [False, False]
    assert all(np.isfinite(value).all() for value in load_tensors(run).values())
    assert len(run.rows("FROM events WHERE message LIKE 'Skipped%'")) == 2


def test_dynamic_sampling_resamples_and_records_dropped_groups(train):
    run = train(
        f"{GRPO} steps=2 reward.function=tests.tiny_models:starts_with_a "
        "filter.strategy=zero_variance"
    )
    groups = run.query("FROM groups")
    assert groups.groupby("step").kept.sum().tolist() == [4, 4]
    assert ((groups.reward_std == 0) == (groups.drop_reason == "zero_variance")).all()
    assert (
        groups.refill_round.max() > 0 and (groups.tokens > 0).all() and (groups.seconds > 0).all()
    )
    flat = (groups.reward_std == 0).groupby(groups.step).mean()
    assert run.signals()["zero_advantage_fraction"].tolist() == approx(flat.tolist())
    mismatch_sql = "FROM tokens JOIN rollouts USING (step, rollout_id) WHERE trained <> kept"
    assert run.rows(mismatch_sql) == []


@pytest.mark.parametrize(("action", "steps"), [("train", 3), ("stop", 1)])
def test_dynamic_sampling_stops_at_max_rounds(train, action, steps):
    settings = "filter.strategy=zero_variance filter.max_rounds=2 filter.max_empty_steps=3"
    run = train(
        f"{GRPO} {settings} filter.on_exhausted={action} "
        "reward.function=tests.tiny_models:constant",
        exit_code=1,
    )
    assert (run.info().status, list(run.checkpoints())) == ("stopped", [steps])
    assert len(run.rows("FROM groups WHERE NOT kept")) == steps * 2 * 4
    assert run.rows("FROM updates") == [] and "grad_norm" not in run.signals()
    assert (
        len(
            run.rows(
                "FROM events WHERE message LIKE '%Dynamic sampling reached filter.max_rounds%'"
            )
        )
        == steps
    )


def test_top_k_keeps_highest_variance_groups_and_scales_advantages(train):
    settings = "advantage.baseline=group steps=1 filter.strategy=top_k filter.value=0.5"
    run = train(f"{settings} filter.loss_scaling=linear")
    assert read_column(run, "SELECT kept FROM groups ORDER BY reward_std") == [
        False,
        False,
        True,
        True,
    ]
    kept_rollouts = run.query("FROM rollouts JOIN groups g USING (group_id) WHERE g.kept")
    np.testing.assert_allclose(
        kept_rollouts.advantage, (kept_rollouts.reward - kept_rollouts.reward_mean) / 2, atol=1e-6
    )


def test_failed_rewards_are_recorded_and_dropped(train):
    run = train(f"{GRPO} reward.function=tests.tiny_models:unreliable")
    seen = set()
    for row in run.rows("FROM rollouts"):
        seen.add(first := row["response"][:1])
        assert row["kept"] == (first not in ("b", "c"))
        if first == "b":
            assert row["reward"] is None and "the judge is down" in row["reward_error"]
        if first == "c":
            assert math.isnan(row["reward"]) and row["drop_reason"] == "reward_error"
    assert seen >= {"a", "b", "c"}
    assert all(read_column(run, "SELECT isfinite(grad_norm) FROM updates"))


def test_run_fails_if_reward_always_fails(train):
    settings = "reward.function=tests.tiny_models:broken data.holdout=2 eval.before_training=true"
    run = train(f"{GRPO} {settings} steps=2", exit_code=1)
    assert "failed on every rollout" in run.info().ending
    assert run.rows("FROM events WHERE step = 0 AND message LIKE '%2 of 2 validation%'")


def test_group_size_one_has_no_zero_advantage_fraction(train):
    run = train(f"{PPO} batch.group_size=1 steps=1 kl.coef=0 kl.reference=false")
    null_signals = read_column(run, "SELECT name FROM signals WHERE value IS NULL")
    assert {"zero_advantage_fraction", "kl"} <= set(null_signals)


def test_sampled_lengths(train):
    lengths = "data.min_prompt_tokens=1 data.max_prompt_tokens=3 sampling.random_limit_from=2"
    run = train(f"{GRPO} {lengths} batch.groups=16 sampling.max_new_tokens=4")
    assert set(read_column(run, "SELECT len(prompt_token_ids) FROM groups")) == {1, 2, 3}
    cut = "SELECT response_tokens FROM rollouts WHERE finish_reason = 'length'"
    assert set(read_column(run, cut)) == {2, 3, 4}


def test_prompt_and_response_fit_the_context(train, tmp_path):
    (tmp_path / "long.txt").write_text("ab" * 100 + "\n" + "c" * 60)
    run = train(f"{GRPO} steps=1 data.path={tmp_path}/long.txt")
    total = (
        "SELECT len(prompt_token_ids) + response_tokens FROM rollouts JOIN groups USING (group_id)"
    )
    assert max(read_column(run, total)) == 64
    assert set(read_column(run, "SELECT len(prompt_token_ids) FROM groups")) == {56, 60}
    assert len(run.rows("FROM events WHERE message LIKE '%context of 64%'")) == 1


def test_adapter_on_output_head_trains(train):
    run = train(f"{GRPO} steps=1 model.lora.rank=2 model.lora.targets=lm_head")
    assert run.signals()["grad_norm"].item() > 0


def test_evaluation_uses_validation_prompts_at_its_intervals(train):
    clocks = "eval.before_training=true eval.every_epochs=2 checkpoint.every_seconds=1e-9"
    run = train(f"{GRPO} {clocks} data.holdout=8 batch.groups=24 data.epochs=3")
    assert run.info().config["steps"] == 6  # 56 prompts make two whole batches.
    assert run.signals()["eval_reward"].index.tolist() == [0, 4, 6]
    assert list(run.checkpoints()) == [1, 2, 3, 4, 5, 6]
    held_out = set(read_column(run, "SELECT prompt FROM eval_rollouts"))
    assert len(held_out) == 8 and not held_out & set(
        read_column(run, "SELECT prompt FROM rollouts")
    )
    assert read_column(run, "SELECT count(DISTINCT prompt) FROM groups WHERE step <= 2") == [48]


def test_exception_is_recorded_with_its_phase_and_rank(train, monkeypatch):
    def run_out_of_memory(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(algorithm, "accumulate_gradient", run_out_of_memory)
    with pytest.raises(MemoryError):
        main(train.build_arguments(GRPO, "run"))
    run = Run(train.directory / "run")
    event = run.rows("FROM events WHERE kind = 'exception'")[0]
    assert (event["step"], event["rank"], event["phase"]) == (1, 0, "update")
    assert "run_out_of_memory" in json.loads(event["details"])["traceback"]
    assert (run.info().status, run.rows("FROM rollouts")) == ("failed", [])


def test_divergence_is_recorded_as_a_reason(train, monkeypatch):
    def raise_divergence(*_):
        raise FloatingPointError("any words")

    monkeypatch.setattr(algorithm, "accumulate_gradient", raise_divergence)
    run = train(GRPO, exit_code=1)
    (details,) = read_column(run, "SELECT details FROM events WHERE kind = 'exception'")
    assert json.loads(details)["reason"] == run.info().stop_reason == "diverged"


@pytest.mark.long
@pytest.mark.parametrize("mode", ["", "asynchronous.enabled=true asynchronous.max_staleness=0"])
def test_solved_prompts_stay_retired_in_fork(train, tmp_path, mode):
    rows = tmp_path / "rows.csv"
    rows.write_text("prompt\n" + "\n".join("abcdefgh"))
    settings = (
        f"{GRPO} {mode} data.path={rows} reward.function=tests.tiny_models:easy_prompts steps=8"
    )
    parent = train(f"{settings} checkpoint.every_steps=4")
    late = "SELECT DISTINCT prompt FROM groups WHERE step > 4 ORDER BY 1"
    assert read_column(parent, late) == list("abcdefgh")
    child = train.fork_run(parent, 4, "filter.retire_after=2 checkpoint.every_steps=2")
    assert read_column(child, late) == list("defgh")
    assert read_history(train.fork_run(child, 6, name="again"), 6) == read_history(child, 6)


def test_long_prompts_are_dropped_whole(train):
    run = train(f"{GRPO} steps=2 data.max_prompt_tokens=3 data.long_prompts=drop")
    assert read_column(run, "SELECT DISTINCT length(prompt) FROM groups") == [2]
