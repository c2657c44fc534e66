import pytest

FILE = """
defaults: [ppo_trainer]
model_path: org/policy
mini: 4
custom_envs: {Lookup: {env_type: search}, Maze: {env_type: grid}}
actor_rollout_ref:
  model: {path: '${model_path}'}
  actor: {ppo_mini_batch_size: '${mini}', clip_ratio_high: 0.3}
  rollout: {temperature: 0.7, gpu_memory_utilization: 0.5, load_format: auto}
trainer: {total_training_steps: 9, save_freq: -1}
es_manager:
  train: {env_groups: 8, group_size: 2, env_configs: {tags: [Lookup]}}
"""
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
FILTER = f"{ROLLOUT}.rollout_filter"
GRPO = "algorithm.adv_estimator=grpo "
IN_REWARD = "algorithm.use_kl_in_reward=true "


@pytest.fixture
def ragen(config_file):
    return config_file(FILE)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {"critic.kind": "separate", "advantage.whiten": "batch", "loss.value_clip": 0.5}),
        ("", {"loss.clip": 0.2, "loss.clip_high": 0.3, "loss.dual_clip": 3, "kl.coef": 0}),
        ("", {"task.name": "search", "steps": 9, "checkpoint.every_steps": None}),
        ("mini=8", {"batch.minibatch_size": 8}),
        ("batch.minibatch_size=2 mini=8", {"batch.minibatch_size": 2}),
        (GRPO + "algorithm.lam=0.5", {"advantage.std": "group", "advantage.lam": 1}),
        (GRPO + "algorithm.norm_adv_by_std_in_grpo=False", {"advantage.std": "none"}),
        (
            "algorithm.adv_estimator=rloo",
            {"advantage.baseline": "leave_one_out", "critic.kind": "none"},
        ),
        (
            f"{ACTOR}.use_kl_loss=True",
            {"kl.placement": "loss", "kl.estimator": "k3", "kl.clamp": 10},
        ),
        (f"{ACTOR}.use_kl_loss=True {ACTOR}.use_ref=False", {"kl.coef": 0, "kl.reference": False}),
        (IN_REWARD, {"kl.placement": "reward", "kl.estimator": "k1", "kl.coef": 0.001}),
        (IN_REWARD + GRPO, {"kl.placement": "score"}),
        (f"{ACTOR}.loss_agg_mode=seq-mean-token-sum", {"loss.aggregation": "sequence_sum"}),
        (
            f"+{FILTER}_ratio=0.25 +{FILTER}_type=std",
            {"filter.strategy": "top_k", "filter.value": 0.25},
        ),
        (f"{FILTER}_top_p_prob_mode=softmax", {"filter.top_p_mode": "softmax"}),
        ("agent_proxy.reward_normalization.method=mean_std", {"advantage.std": "group"}),
        (f"{ACTOR}.optim.lr_warmup_steps=3", {"optimizer.schedule.warmup": 3}),
        ("model_path=org/modèle", {"model.name": "org/modèle", "critic.model": None}),
        ("es_manager.train.env_configs.tags=[Maze] task.name=my:Maze", {"task.name": "my:Maze"}),
    ],
)
def test_mapping(ragen, arguments, expected):
    ragen.assert_settings(arguments, expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("es_manager.train.env_configs.tags=[Lookup,Maze]", "environment Maze (grid)"),
        ("algorithm.bi_level_gae=True", "bi-level GAE"),
        ("algorithm.adv_estimator=remax", "no equivalent"),
        (f"{FILTER}_value=0.5 {FILTER}_metric=entropy", "this metric"),
        (f"+{FILTER}_novelty=1", "rollout_filter_novelty: unknown"),
        (f"{FILTER}_value=0.125", "8 groups x 2 rollouts x filter.value 0.125 = 2"),
        (IN_REWARD + f"{ACTOR}.use_kl_loss=True", "both the reward and the loss"),
        (IN_REWARD + "algorithm.kl_ctrl.type=adaptive", "KL per token"),
        ("+critic.ppo_epochs=2", "critic.ppo_epochs=1"),
        (f"{ROLLOUT}.temperatur=1", f"Did you mean {ROLLOUT}.temperature?"),
    ],
)
def test_unsupported_settings_are_rejected(ragen, arguments, cause):
    ragen.assert_rejected(arguments, cause)


def test_notes(ragen):
    assert "ppo_mini_batch_size=4 (from mini) -> batch.minibatch_size=4" in ragen.get_notes(
        "mapped"
    )
    assert f"the rest of {ROLLOUT}" in ragen.get_notes("not applied")
    assert "Set data.path" in ragen.get_notes("missing")
    assert not ragen.get_notes("missing", "task.name=math")


def test_search_environment_and_engine_are_mapped(ragen):
    server = "+custom_envs.Lookup.env_config.retrieval_server_url=http://127.0.0.1:9"
    expected = {
        "search.max_turns": 7,
        "search.format_penalty": 0.25,
        "retrieval.top_k": 5,
        "retrieval.url": "http://127.0.0.1:9",
        "vllm.memory_fraction": 0.5,
        "sampling.backend": "transformers",
    }
    ragen.assert_settings(
        f"+agent_proxy.max_turn=7 +es_manager.format_penalty=-0.25 {server}", expected
    )
    ragen.assert_settings(f"{server} retrieval.corpus=passages.jsonl", {"retrieval.url": None})
