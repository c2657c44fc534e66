"""Real verl, in an environment without Rollscope. Each launch takes over a minute."""

import json
import re
import shutil
import statistics
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

from store import Run
from tests.commands import run_record, run_rollscope
from tests.trainers import verl_workspace

RATE = "actor_rollout_ref.actor.optim.lr"


@pytest.fixture(scope="module")
def workspace(shared, get_trainer_python):
    get_trainer_python("verl")
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("needs unshare and ip, to keep Ray on loopback")
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path.
        yield verl_workspace.prepare_workspace(Path(short), shared)


@pytest.fixture(scope="module")
def train(workspace, get_trainer_python):
    def run(name, *settings):
        done = run_record(
            name, "./train_verl.sh", *settings, cwd=workspace, PY=str(get_trainer_python("verl"))
        )
        assert done.returncode == 0, done.stdout[-3000:]
        return Run(workspace / name), done.stdout

    return run


@pytest.fixture(scope="module")
def filtered(train, workspace):
    return train(
        "filtered",
        *(
            f"data.train_files={workspace}/mixed.parquet",
            "trainer.save_freq=1",
            "trainer.test_freq=3",
        ),
        *("algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=score"),
    )


def _read_logged_metric(console, name):
    return [
        float(value)
        for value in re.findall(rf" {re.escape(name)}:(?:np\.\w+\()?([^\s)]+)", console)
    ]


def _query_by_step(run, expression, table="rollouts", where="kept"):
    rows = run.rows(
        f"SELECT {expression} AS x FROM {table} WHERE {where} GROUP BY step ORDER BY step"
    )
    return [row["x"] for row in rows]


def test_recorded_signals_equal_the_trainers_log(filtered):
    run, console = filtered

    assert run.info().status == "finished" and not run.rows("FROM events WHERE kind = 'gap'")
    assert _query_by_step(run, "avg(reward)") == pytest.approx(
        _read_logged_metric(console, "critic/score/mean")
    )
    for expression, metric_name in (
        ("avg(advantage)", "critic/advantages/mean"),
        ("avg(logp_sampler - logp_old)", "rollout_corr/kl"),
    ):
        recorded_values = _query_by_step(run, expression, "tokens", "trained")
        assert recorded_values == pytest.approx(_read_logged_metric(console, metric_name), abs=1e-5)
    gaps = _query_by_step(run, "list(logp_ref - logp_old)", "tokens", "trained")
    rounded_gaps = (torch.tensor(step).bfloat16() for step in gaps)  # As verl computes this one.
    k3 = [float((gap.exp() - gap - 1).float().mean()) for gap in rounded_gaps]
    assert k3 == pytest.approx(_read_logged_metric(console, "actor/kl_loss"), rel=0.01)
    dropped_counts = _query_by_step(run, "count(*)", "groups", "drop_reason = 'zero_variance'")
    assert dropped_counts and dropped_counts == _read_logged_metric(
        console, "training/filter_groups/evicted_samples"
    )
    assert run.rows("SELECT DISTINCT name FROM reward_components") == [{"name": "letters"}]
    assert run.rows("FROM groups WHERE answer IS NULL") == []
    assert _query_by_step(run, "count(*)", "eval_rollouts", "true") == [9]


def test_replay_matches_the_recorded_gradient(filtered, workspace):
    done = run_rollscope("replay", "filtered", "--step=3", "--json", cwd=workspace)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)

    assert not result["approximate"]
    assert result["grad_norm"] == pytest.approx(
        _read_logged_metric(filtered[1], "actor/grad_norm")[2], rel=0.02
    )
    assert sum(rollout["share"] for rollout in result["rollouts"]) == pytest.approx(1, abs=1e-3)


def test_fork_applies_its_learning_rate_and_does_not_modify_its_parent(filtered, workspace):
    def read_parent_mtimes():
        top = filtered[0].checkpoints()[1].parent
        directories = (top, workspace / "out" / top.name / "rollouts")
        return {
            file: file.stat().st_mtime_ns
            for directory in directories
            for file in directory.rglob("*")
        }

    before, reward_source = read_parent_mtimes(), (workspace / "letters.py").read_text()
    (workspace / "letters.py").write_text("raise SystemExit('edited since the recording')")
    done = run_rollscope(
        "fork", "filtered", "--step=2", f"{RATE}=1e-5", "--out=slower", cwd=workspace
    )
    (workspace / "letters.py").write_text(reward_source)
    child = Run(workspace / "slower")
    (measured_lr,) = child.read_series("metrics")["rollscope/lr_from_weights"].dropna()

    assert done.returncode == 0, done.stderr
    assert measured_lr == pytest.approx(1e-5, rel=0.01)
    assert child.info().changes == {RATE: [1e-3, 1e-5]} and list(child.checkpoints()) == [3]
    assert read_parent_mtimes() == before


def test_injected_outlier_rollout_ranks_first(filtered, workspace):
    mistake = (
        *(
            "reward.custom_reward_function.name=with_outlier",
            "algorithm.filter_groups.enable=false",
        ),
        "algorithm.norm_adv_by_std_in_grpo=false",
    )
    done = run_rollscope("fork", "filtered", "--step=2", *mistake, "--out=planted", cwd=workspace)
    assert done.returncode == 0, done.stderr
    result = json.loads(
        run_rollscope("replay", "planted", "--step=3", "--json", cwd=workspace).stdout
    )

    assert result["rollouts"][0]["reward"] == 500 and not result["approximate"]
    assert result["grad_norm"] == pytest.approx(result["recorded_grad_norm"], rel=0.02)


def test_bypass_mode_with_a_pythonpath_in_the_config(train, workspace):
    run, _ = train(
        "bypass",
        *("trainer.total_training_steps=1", "trainer.save_freq=-1"),
        "algorithm.rollout_correction.bypass_mode=true",
        f"+ray_kwargs.ray_init.runtime_env.env_vars.PYTHONPATH={workspace}/ext",
    )

    assert run.rows("SELECT count(logp_sampler) > 0 AS a, count(logp_old) AS b FROM tokens") == [
        {"a": True, "b": 0}
    ]


def test_excessive_learning_rate_is_diagnosed_and_its_fix_confirmed(train, workspace):
    train("high", f"{RATE}=0.3", "trainer.total_training_steps=8", "trainer.save_freq=-1")
    finding = json.loads(run_rollscope("diagnose", "high", "--json", cwd=workspace).stdout)[
        "findings"
    ][0]
    done = run_rollscope("experiment", "high", "--seeds=5", "--jobs=1", "--json", cwd=workspace)
    (arm,) = json.loads(done.stdout)["arms"]
    print(done.stdout)

    assert finding["cause"] == "step-too-large"
    assert (arm["overrides"], arm["verdict"]) == ({RATE: 0.03}, "fixed")


@pytest.fixture(scope="module")
def sources(train, workspace):
    return train(
        "sources",
        f"data.train_files={workspace}/sources.parquet",
        f"data.val_files={workspace}/sources-val.parquet",
        "reward.custom_reward_function.name=score_by_source",
        *("data.train_batch_size=8", "trainer.total_training_steps=6", "trainer.save_freq=1"),
        *("trainer.val_before_train=true", "trainer.test_freq=2"),
        f"trainer.rollout_data_dir={workspace}/sources-dump",
    )


def _read_dump(directory):
    lines = (line for path in directory.glob("*.jsonl") for line in path.read_text().splitlines())
    return list(map(json.loads, lines))


def _read_signal(run, name):
    return _query_by_step(run, "sum(value)", "signals", f"name = '{name}'")


def _read_slice_signal(run, name):
    rows = run.rows("FROM slice_signals WHERE name = ?", [name])
    values = {(row["step"], row["slice"]): row["value"] for row in rows}
    assert len(values) == len(rows)
    return values


def test_slice_rewards_equal_the_dump_and_the_validation_metrics(sources, workspace):
    run, console = sources
    dataset = pd.read_parquet(workspace / "sources.parquet").itertuples()
    source_by_prompt = {f"{row.prompt[0]['content']}>": row.data_source for row in dataset}
    scores = defaultdict(list)
    for row in _read_dump(workspace / "sources-dump"):
        scores[row["step"], source_by_prompt[row["input"]]].append(row["score"])
    validation_rewards = {
        (step, source): value
        for section, source in (("core", "local/length"), ("aux", "letters"))
        for step, value in zip(
            (0, 2, 4, 6),
            _read_logged_metric(console, f"val-{section}/{source}/reward/mean@1"),
            strict=True,
        )
    }

    assert not run.rows("FROM events WHERE kind = 'gap'")
    assert {source for _, source in scores} == {"local/length", "letters"}
    assert _read_slice_signal(run, "reward") == pytest.approx(
        {key: statistics.mean(values) for key, values in scores.items()}
    )
    assert _read_slice_signal(run, "eval_reward") == pytest.approx(validation_rewards)
    computed_rewards = run.rows("SELECT step, slice, avg(reward) FROM eval_rollouts GROUP BY ALL")
    assert {(s, n): v for s, n, v in map(dict.values, computed_rewards)} == pytest.approx(
        validation_rewards
    )


def test_groups_keep_their_dataset_rows(sources, workspace):
    dataset = pd.read_parquet(workspace / "sources.parquet").drop(columns="prompt")
    groups = sources[0].rows("SELECT row_index, metadata FROM groups")

    assert len(groups) == 48
    for group in groups:
        assert json.loads(group["metadata"]) == dataset.iloc[group["row_index"]].to_dict()


@pytest.fixture(scope="module")
def agent(train, workspace):
    verl_workspace.prepare_agent(workspace)
    code, rollout = workspace / "ext" / "verl_agent.py", "actor_rollout_ref.rollout"
    return train(
        "agent",
        f"actor_rollout_ref.model.path={workspace}/agent-model",
        *(f"data.train_files={workspace}/agent.parquet", "data.max_response_length=112"),
        *("data.max_prompt_length=160", "data.train_batch_size=8", "trainer.save_freq=-1"),
        f"reward.custom_reward_function.path={code}",
        f"{rollout}.multi_turn.function_tool_path={code}",
        *(f"{rollout}.multi_turn.enable=true", f"{rollout}.multi_turn.max_assistant_turns=3"),
        f"{rollout}.agent.agent_loop_config_path={workspace}/loops.yaml",
        f"trainer.rollout_data_dir={workspace}/agent-dump",
    )


def test_injected_faults_are_counted_exactly(agent, workspace):
    run, faults = agent[0], Counter((workspace / "ext" / "faults.log").read_text().split())
    errors = Counter(row["error_kind"] for row in run.rows("FROM tool_calls"))
    endings = Counter(row["finish_reason"] for row in run.rows("FROM rollouts"))

    assert not run.rows("FROM events WHERE kind = 'gap'") and "not recorded" not in agent[1]
    assert errors["timeout"] == faults["tool_timeout"] > 0
    assert errors["tool_error"] == faults["tool_error"] > 0
    assert sum(_read_signal(run, "tool/lookup/timeouts")) == faults["tool_timeout"]
    assert endings["timeout"] == faults["episode_timeout"] == 1
    assert endings["max_turns"] and endings["stop"] and endings.total() == 3 * 8 * 4


def test_tool_output_is_not_the_models_text(agent):
    run = agent[0]
    turns = run.rows("""
        SELECT any_value(observation) AS observation, any_value(reasoning) AS reasoning,
            list(result) FILTER (result IS NOT NULL) AS results
        FROM turns LEFT JOIN tool_calls USING (step, rollout_id, turn)
        JOIN (SELECT rollout_id FROM rollouts WHERE slice = 'lookup') USING (rollout_id)
        GROUP BY rollout_id, turn HAVING any_value(observation) <> ''""")
    texts = run.rows("""
        SELECT any_value(response) AS response,
            string_agg(text, '' ORDER BY position) FILTER (role = 'generated') AS generated
        FROM tokens JOIN rollouts USING (rollout_id) GROUP BY rollout_id""")

    assert any(turn["reasoning"] == "look it up" for turn in turns)
    assert all(turn["observation"] == f"{turn['results'][0]}>" for turn in turns)
    assert all(row["response"] == row["generated"].replace("<eos>", "") for row in texts)
    # Only a sampled token has a log-probability from the sampler.
    assert not run.rows("FROM tokens WHERE (role = 'generated') = (coalesce(logp_sampler, 0) = 0)")
    assert not run.rows("FROM tokens WHERE role = 'observation' AND trained")


def test_outputs_of_one_episode_are_one_rollout(agent, workspace):
    scores = {
        row["uid"].rpartition("_")[0]: row["score"]
        for row in _read_dump(workspace / "agent-dump")
        if row["uid"].endswith("_1")
    }
    rollouts = agent[0].rows("""
        SELECT any_value(r.reward) AS reward, list(observation ORDER BY turn) AS observations
        FROM rollouts r JOIN turns USING (rollout_id)
        WHERE slice = 'retry' AND kept GROUP BY rollout_id""")

    assert scores and sorted(row["reward"] for row in rollouts) == sorted(scores.values())
    assert all(len(row["observations"]) == 2 for row in rollouts)
    assert all(row["observations"][0].strip() == "AGAIN>" for row in rollouts)


@pytest.fixture(scope="module")
def asynchronous(train, workspace, sources):
    """A run on the rows that were exported from `sources`."""
    done = run_rollscope("prompts", "sources", "--out=exported.parquet", cwd=workspace)
    assert done.returncode == 0, done.stderr
    correction = "algorithm.rollout_correction"
    return train(
        "asynchronous",
        f"data.train_files={workspace}/exported.parquet",
        "reward.custom_reward_function.name=score_by_source",
        *(
            "trainer.v1.trainer_mode=colocate_async",
            "trainer.v1.sampler.max_off_policy_threshold=2",
        ),
        "trainer.v1.colocate_async.num_warmup_batches=2",
        *("trainer.total_training_steps=5", "trainer.save_freq=-1"),
        *(f"{correction}.rollout_is=token", f"{correction}.rollout_rs=token_k1"),
        f"{correction}.rollout_rs_threshold='0.9_1.1'",
    )


def test_exported_rows_train_unchanged(asynchronous, workspace):
    original, exported = (
        {row["extra_info"]["index"]: row for row in pq.read_table(workspace / name).to_pylist()}
        for name in ("sources.parquet", "exported.parquet")
    )

    assert len(exported) == 48 and exported == {index: original[index] for index in exported}
    assert asynchronous[0].info().status == "finished"


def test_asynchronous_staleness_waiting_and_discarded_work(asynchronous):
    run, console = asynchronous
    staleness = _read_logged_metric(console, "training/off_policy/trajectory_staleness_worst/max")
    stale_counts = _query_by_step(run, "count(*)", "groups", "drop_reason = 'stale'")

    assert not run.rows("FROM events WHERE kind = 'gap'")
    assert _read_signal(run, "staleness") == staleness and max(staleness) > 0
    assert stale_counts == _read_logged_metric(console, "training/off_policy/evicted_samples")
    assert stale_counts and not run.rows("FROM rollouts WHERE queue_seconds IS NULL")
    assert len(run.rows("FROM timings WHERE phase = 'wait'")) == 5


def test_tokens_that_rollout_correction_rejected_have_weight_zero(asynchronous):
    run, console = asynchronous
    expected = _read_logged_metric(console, "rollout_corr/rollout_rs_masked_fraction")
    masked = _query_by_step(run, "avg((importance_weight = 0)::INT)", "tokens", "trained")

    assert max(expected) > 0 and masked == pytest.approx(expected, abs=1e-5)
    assert _read_signal(run, "masked_fraction") == pytest.approx(expected, abs=1e-5)
