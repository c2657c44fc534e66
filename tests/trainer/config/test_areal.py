import pytest

FILE = """
trial_name: one
tokenizer_path: ${actor.path}
gconfig: {n_samples: 4, max_new_tokens: 64}
actor:
  path: org/policy
  optimizer: {lr: 3e-6}
train_dataset: {batch_size: 8, path: openai/gsm8k}
valid_dataset: {path: openai/gsm8k}
evaluator: {freq_steps: 5}
sglang: {model_path: '${nowhere}'}
stats_logger: {wandb: {wandb_api_key: hunter2, entity: '${oc.env:SECRET}'}}
"""
LEGACY = """
actor: {path: org/policy}
dataset: {path: sums.jsonl, train_bs_n_seqs: 8}
group_size: 4
ppo: {disable_value: true, reward_output_scaling: 5, reward_output_bias: -1, gen: {top_k: 20}}
"""
DECOUPLED = "actor.use_decoupled_loss=true "
CRITIC = "'+critic={path:${actor.path},optimizer:${actor.optimizer}}' "


def format_norm_section(section, mean, std, more=""):
    return f"+actor.{section}_norm={{mean_level:{mean},std_level:{std},group_size:4{more}}} "


@pytest.fixture
def areal(config_file):
    return config_file(FILE)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {"advantage.whiten": "none", "optimizer.eps": 1e-8, "kl.coef": 0.1}),
        ("", {"batch.minibatches": 4, "batch.minibatch_size": None, "reward.clip": 20}),
        ("", {"steps": None, "data.epochs": 1, "sampling.top_k": 0, "optimizer.name": "adamw"}),
        ("+actor.group_adv_norm=false", {"advantage.whiten": "batch", "optimizer.eps": 1e-5}),
        ("+async_training=true", {"advantage.whiten": "none", "optimizer.eps": 1e-5}),
        ("actor.group_adv_norm=true +actor.group_size=4", {"advantage.whiten": "group"}),
        ("actor.group_reward_norm=true +actor.group_size=4", {"advantage.std_eps": 1e-9}),
        (
            format_norm_section("reward", "group", "null"),
            {"advantage.baseline": "group", "advantage.std": "none"},
        ),
        (
            format_norm_section("reward", "group", "batch"),
            {"advantage.std": "batch", "advantage.std_eps": 1e-5},
        ),
        (
            format_norm_section("reward", "group", "null", ",mean_leave1out:true"),
            {"advantage.baseline": "leave_one_out"},
        ),
        (
            format_norm_section("adv", "group", "none"),
            {"advantage.baseline": "group", "advantage.whiten": "none"},
        ),
        (
            format_norm_section("adv", "group", "group") + "batch.group_size=2",
            {"advantage.whiten": "group"},
        ),
        ("", {"loss.old_logp": "sampler", "loss.behaviour_weight": "none"}),
        (DECOUPLED, {"loss.old_logp": "recomputed", "loss.behaviour_cap": None}),
        (
            DECOUPLED + "actor.behave_imp_weight_mode=token_truncate",
            {"loss.behaviour_weight": "truncate", "loss.behaviour_cap": 5},
        ),
        (
            DECOUPLED + "actor.rejection_sampling.upper=2",
            {"loss.behaviour_weight": "mask", "loss.behaviour_cap": 2},
        ),
        (
            "actor.dynamic_sampling=true",
            {"filter.strategy": "zero_variance", "filter.max_rounds": 1},
        ),
        ("gconfig.temperature=0.5", {"loss.temperature": 1}),
        (CRITIC + "model.name=tiny", {"critic.model": None, "critic.optimizer.lr": 3e-6}),
        (CRITIC + "critic.path=org/judge model.name=tiny", {"critic.model": "org/judge"}),
        (
            CRITIC + "+critic.optimizer.beta1=0.5",
            {"critic.optimizer.betas": [0.5, 0.999], "critic.optimizer.lr": 3e-6},
        ),
        ("", {"task.name": "math", "data.subset": "main", "data.eval_path": "openai/gsm8k"}),
        ("data.path=org/sums", {"data.subset": None, "data.eval_path": None, "data.holdout": 256}),
        ("+recover={mode:auto,freq_secs:60} +saver.freq_secs=90", {"checkpoint.every_seconds": 60}),
    ],
)
def test_mapping(areal, arguments, expected):
    areal.assert_settings(arguments, expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("actor.importance_sampling_level=sequence", "GSPO"),
        ("actor.m2_threshold=0.04", "M2PO"),
        ("+actor.new_loss=true", "actor.new_loss: unknown"),
        ("train_dataset.type=sft", "supervised"),
        ("train_dataset.path=org/geometry3k", "images"),
        ("+actor.reward_norm={mean_level:group,group_size:2}", "group_size=4"),
        (format_norm_section("reward", "batch", "group"), "std around mean_level=batch"),
        (CRITIC + format_norm_section("adv", "group", "none"), "mixing it"),
        (DECOUPLED + "actor.rejection_sampling.level=sequence", "whole sequences"),
        ("+ref.path=org/other", "reference other than"),
        ("'actor.path=${oc.env:MODEL}'", "resolver oc.env"),
    ],
)
def test_unsupported_settings_are_rejected(areal, arguments, cause):
    areal.assert_rejected(arguments, cause)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("train_dataset.path=path_to_math", "data.path=mine.csv"),
        ("train_dataset.path=org/puzzles", "reward.function=mine:score"),
        ("+max_turns=3", "task.name=mine:Agent"),
    ],
)
def test_missing_settings_can_be_overridden(areal, arguments, remedy):
    assert areal.get_notes("missing", arguments)
    assert not areal.get_notes("missing", f"{arguments} {remedy}")


def test_dapo_overlong_penalty(areal):
    arguments = "actor.overlong_reward_penalty=true actor.overlong_tokens=4"
    reward = areal.resolve_with(f"{arguments} actor.overlong_penalty_factor=0.5").config.reward
    assert (reward.overlong_tokens, reward.overlong_penalty) == (4, 0.5)


def test_secrets_are_absent_from_notes_and_config(areal, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    assert "hunter2" not in repr(areal.resolve_with())


def test_legacy_layout(config_file):
    legacy = config_file(LEGACY)
    # Upstream scores (-1 + 1) x 5 = 0 and (1 + 1) x 5 = 10.
    legacy.assert_settings("", {"reward.bias": 0, "reward.scale": 10, "advantage.whiten": "batch"})
    legacy.assert_settings("", {"batch.groups": 8, "batch.group_size": 4, "sampling.top_k": 20})
    legacy.assert_settings(
        "success_rate_lb=0.1 success_rate_ub=0.9", {"filter.strategy": "zero_variance"}
    )
    legacy.assert_rejected(
        "success_rate_lb=0.3 success_rate_ub=0.9", "groups other than zero-variance"
    )
    legacy.assert_rejected("ppo.disable_value=false", "ppo.value_norm=false")
    legacy.assert_settings(
        "ppo.disable_value=false ppo.value_norm=false", {"critic.kind": "separate"}
    )


@pytest.mark.parametrize(
    ("mode", "servers", "tensor_parallel", "processes"),
    [
        ("sglang.d4p1t1+d4p1t1", 4, 1, 4),
        ("4p1t1+4p1t1", 4, 1, 4),
        ("vllm:d2p1t2+fsdp:d2p1t2", 2, 2, 4),
        ("sglang:d1p2t2+megatron:d3", 1, 4, 3),
        ("vllm:d8|fsdp:d8", 0, 1, 8),
    ],
)
def test_allocation_mode_sets_the_servers(areal, mode, servers, tensor_parallel, processes):
    argument = f"'+allocation_mode=\"{mode}\"'"
    areal.assert_settings(
        argument, {"vllm.servers": servers, "vllm.tensor_parallel": tensor_parallel}
    )
    assert f"--num_processes {processes}." in areal.get_notes("differs", argument)


def test_asynchrony_counts_rollouts_where_areal_counts_groups(areal):
    rollout = "+rollout.max_head_offpolicyness=3 +rollout.max_concurrent_rollouts=5"
    expected = {"asynchronous.max_staleness": 3, "asynchronous.max_concurrent_rollouts": 20}
    areal.assert_settings(rollout, expected | {"asynchronous.enabled": True})
    areal.assert_settings(f"{rollout} +async_training=false", {"asynchronous.enabled": False})


def test_long_prompts_are_dropped(areal):
    expected = {"data.max_prompt_tokens": 100, "data.long_prompts": "drop"}
    areal.assert_settings("+train_dataset.max_length=100", expected)
