import pytest

METHOD = """
method:
  {name: PPOConfig, num_rollouts: 20, chunk_size: 8, ppo_epochs: 2, init_kl_coef: 0.1, target: 3,
   horizon: 500, gamma: 0.9, lam: 0.8, cliprange: 0.3, cliprange_value: 0.4, vf_coef: 0.5,
   scale_reward: ref, ref_mean: null, ref_std: 2, cliprange_reward: 7,
   gen_kwargs: {max_new_tokens: 10}}
"""
TRAIN = "seq_length: 40, epochs: 50, total_steps: 60, batch_size: 12, eval_interval: 10"
FILE = f"""{METHOD}
train: {{{TRAIN}, checkpoint_interval: 20, trainer: AcceleratePPOTrainer}}
model: {{model_path: org/tuned, num_layers_unfrozen: 3}}
tokenizer: {{tokenizer_path: base}}
optimizer: {{name: adamw, kwargs: {{lr: 4e-4}}}}
scheduler: {{name: cosine_annealing, kwargs: {{T_max: 1e3, eta_min: 1e-4}}}}
"""
LINEAR = "~scheduler.kwargs scheduler.name=linear scheduler.kwargs.total_iters="


@pytest.fixture
def trlx(config_file):
    return config_file(FILE)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {"batch.groups": 24, "batch.minibatch_size": 12, "data.max_prompt_tokens": 30}),
        ("", {"steps": 15, "eval.every_steps": 3, "checkpoint.every_steps": 5}),
        ("train.epochs=7", {"steps": 7}),
        ("train.batch_size=24", {"batch.minibatch_size": None, "steps": 30}),
        ("", {"sampling.top_k": 50, "optimizer.weight_decay": 0.01, "seed": 1000}),
        ("", {"optimizer.max_grad_norm": None, "advantage.whiten": "minibatch"}),
        ("", {"advantage.gamma": 0.9, "advantage.lam": 0.8, "loss.value_coef": 0.5}),
        ("", {"kl.target": 3, "kl.horizon": 500, "kl.adapt_every": "epoch"}),
        ("method.target=null", {"kl.target": None}),
        ("", {"reward.normalize": "reference", "reward.reference_std": None, "reward.clip": 7}),
        ("method.ref_mean=0", {"reward.reference_std": 2}),
        ("", {"optimizer.schedule.length": 1000, "optimizer.schedule.final_ratio": 0.25}),
        (LINEAR + "5", {"optimizer.schedule.warmup": 5, "optimizer.schedule.warmup_from": 1 / 3}),
        (
            LINEAR + "9 scheduler.kwargs.start_factor=0.5 scheduler.kwargs.end_factor=0.1",
            {"optimizer.lr": 2e-4, "optimizer.schedule.final_ratio": 0.2},
        ),
        ("model.num_layers_unfrozen=-1", {"model.train_layers": None}),
        ("+model.peft_config={r:4}", {"model.lora.rank": 4, "model.train_layers": None}),
        ("+method.gen_experience_kwargs={max_new_tokens:5}", {"sampling.max_new_tokens": 5}),
        ("", {"model.tokenizer": "base"}),
        ("model.name=other", {"model.tokenizer": None}),
        ("model.model_path=null model.name=other", {"model.name": "other"}),
        ("optimizer.lr=0 optimizer.kwargs.lr=1", {"optimizer.lr": 0}),
        ("train.tracker=wandb", {"wandb.mode": "offline"}),
    ],
)
def test_mapping(trlx, arguments, expected):
    trlx.assert_settings(arguments, expected)


def test_early_layout_counts_the_prompt_in_its_lengths(config_file):
    method = METHOD.replace("max_new_tokens: 10", "max_length: 40, min_length: 40")
    train = f"train: {{{TRAIN}, lr_init: 2e-4, lr_target: 1e-4, opt_betas: [0.8, 0.9]}}"
    file = config_file(f"{method}\n{train}\nmodel: {{model_path: m, tokenizer_path: m}}")
    file.assert_settings("", {"optimizer.betas": [0.8, 0.9], "optimizer.schedule.length": 60})
    file.assert_settings("data.max_prompt_tokens=4", {"sampling.min_new_tokens": 36})
    file.assert_settings("sampling.max_new_tokens=6", {"sampling.min_new_tokens": 6})
    assert "minimum length" in file.get_notes("warning")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("method.name=ilqlconfig", "ILQL"),
        ("train.trainer=Mine", "not trlX's standard PPO trainer"),
        ("model.model_path=null", "model path is empty"),
        ("model.model_arch_type=seq2seq", "encoder-decoder"),
        ("method.gen_kwargs.do_sample=false", "greedy"),
        ("+method.entropy_bonus=0.1", "method.entropy_bonus: unknown"),
        ("+model.peft_config={peft_type:PREFIX_TUNING}", "no equivalent"),
        ("method.cliprange=-1", "It comes from method.cliprange"),
        ("method.chunk_size=0", "whole number from 1"),
        ("~method.lam", "method.lam is not set"),
        ("batch.grups=2", "Did you mean batch.groups?"),
        ("method.lamm=1", "Did you mean method.lam?"),
        ("method.lam=1,2", "several values"),
    ],
)
def test_unsupported_settings_are_rejected(trlx, arguments, cause):
    trlx.assert_rejected(arguments, cause)


def test_notes(trlx):
    assert "method.cliprange=0.3 -> loss.clip=0.3" in trlx.get_notes("mapped")
    assert "method.cliprange: replaced by your loss.clip" in trlx.get_notes(
        "not applied", "loss.clip=1"
    )
    assert "train.colour: not known" in trlx.get_notes("not applied", "+train.colour=red")
    assert "/no/such/model" in trlx.get_notes("missing", "model.model_path=/no/such/model")


def test_reward_and_prompts_must_be_provided(trlx):
    trlx.assert_settings("data.path=mine.csv", {"task.name": None})
    assert "reward.function" in trlx.get_notes("missing", "data.path=mine.csv")
    assert "data.path" in trlx.get_notes("missing", "reward.function=mine:score")
    assert not trlx.get_notes("missing", "data.path=mine.csv reward.function=mine:score")
    assert not trlx.get_notes("missing", "task.name=sentiment")


def test_config_without_save_interval_uses_default(trlx):
    expected = {"checkpoint.every_steps": None, "checkpoint.every_seconds": 900}
    trlx.assert_settings("train.checkpoint_interval=0", expected)
