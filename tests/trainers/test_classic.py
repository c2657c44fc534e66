"""TRL's classic PPO, unedited: 0.4.4 scores the padding after EOS, and 0.4.7 cuts it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from diagnosis import diagnose
from store import Run
from tests import commands

SCRIPTS = Path(__file__).parent / "scripts"
SCRIPT = SCRIPTS / "train_classic_ppo.py"
SETTINGS = ("steps=4", "mini_batch_size=8")
VERSIONS = {"trl-0.4.4": "right", "trl-0.4.7": "left", "trl-0.11": "right"}
"""And the side on which the script pads."""


@pytest.fixture(scope="module")
def model(get_trainer_python, tmp_path_factory):
    path = tmp_path_factory.mktemp("reviews")
    commands.run(
        get_trainer_python("trl-0.4.4"), SCRIPTS / "pretrain_reviews.py", path, 100, cwd=path
    ).check_returncode()
    return path


@pytest.fixture(scope="module")
def train(get_trainer_python, record, model, tmp_path_factory):
    made = {}

    def record_training(version, *settings, launcher=(), code=0):
        if (key := (version, *settings, *launcher)) not in made:
            directory = made[key] = tmp_path_factory.mktemp("classic")
            arguments = (*launcher, SCRIPT, model, "out", *SETTINGS, *settings)
            done = record(
                "run",
                get_trainer_python(version),
                *arguments,
                get_padding_side(version),
                cwd=directory,
            )
            assert done.returncode == code, done.stderr
        return Run(made[key] / "run")

    return record_training


def get_padding_side(version):
    return f'padding_side="{VERSIONS[version]}"'


def read_stats(run):
    return json.loads((run.path.parent / "out" / "stats.json").read_text())


def find_negative_kl(run):
    return next((f for f in diagnose(run).findings if f.rule == "negative-kl"), None)


@pytest.mark.parametrize("version", VERSIONS)
def test_recorded_signals_equal_the_trainers_metrics(train, version):
    run = train(version)
    info, signals = run.info(), run.signals()
    assert (info.source, info.status, info.last_step) == ("trl-ppo", "finished", 4)
    assert info.config["sampling"]["top_k"] == 0
    assert not run.rows("SELECT message FROM events WHERE kind IN ('gap', 'warning')")
    assert {"generate", "old_policy", "reference", "update"} <= set(run.table("timings")["phase"])
    for step, stats in enumerate(read_stats(run), 1):
        rollouts, tokens = (run.table(name, step=step) for name in ("rollouts", "tokens"))
        assert signals["reward"][step] == pytest.approx(stats["ppo/mean_scores"])
        assert signals["value_loss"][step] == pytest.approx(stats["ppo/loss/value"])
        assert list(rollouts["kl"]) == pytest.approx(stats["objective/kl_dist"], abs=1e-4)
        assert list(rollouts["response_tokens"]) == stats["tokens/responses_dist"]
        assert -tokens["logp_old"].sum() / 16 == pytest.approx(stats["objective/entropy"], 1e-5)
        assert tokens["advantage"].mean(skipna=False) == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("version", VERSIONS)
def test_token_values_align_with_their_tokens(train, model, version):
    import transformers

    run = train(version)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    rollouts = run.rows(
        "SELECT rollout_id, prompt_token_ids, reward FROM rollouts JOIN groups "
        "USING (step, group_id) WHERE step = 1"
    )
    width = max(len(row) for row in read_stats(run)[0]["objective/logprobs"]) + 1
    actual, expected = [], []
    for rollout in rollouts:
        tokens = run.table("tokens", rollout_id=rollout["rollout_id"])
        prompt = rollout["prompt_token_ids"]
        ids = [*prompt, *tokens["token_id"]]
        left = [0] * (width - len(ids) if VERSIONS[version] == "left" else 0)
        mask = torch.tensor([left + [1] * len(ids)])
        logits = reference(torch.tensor([left + ids]), attention_mask=mask).logits[0].detach()
        logps = logits.log_softmax(-1)[-len(tokens) - 1 : -1]
        token_logps = logps[torch.arange(len(tokens)), tokens["token_id"].tolist()]
        assert list(tokens["logp_ref"]) == pytest.approx(token_logps.tolist(), abs=1e-4)
        # At step 1 there is no KL, so GAE follows from the values and the score.
        deltas = np.diff([*tokens["value"], rollout["reward"]])
        expected += [deltas[t:] @ 0.95 ** np.arange(len(deltas) - t) for t in range(len(deltas))]
        actual += [tokens["advantage"].to_numpy()]
    # Whitening keeps a rollout's advantages on a straight line, whichever minibatch it was in.
    expected_chunks = np.split(np.array(expected), np.cumsum([len(chunk) for chunk in actual])[:-1])
    fits = [
        np.corrcoef(a, b)[0, 1] for a, b in zip(actual, expected_chunks, strict=True) if len(a) > 2
    ]
    assert len(fits) > 4 and min(fits) > 0.9999


@pytest.mark.parametrize("version", ["trl-0.4.4", "trl-0.11"])
def test_recording_does_not_change_the_weights(train, get_trainer_python, model, tmp_path, version):
    arguments = (SCRIPT, model, "out", *SETTINGS, get_padding_side(version))
    commands.run(get_trainer_python(version), *arguments, cwd=tmp_path).check_returncode()
    directories = (tmp_path, train(version).path.parent)
    plain, record_training = (
        torch.load(directory / "out" / "weights.pt") for directory in directories
    )
    assert all(torch.equal(plain[name], record_training[name]) for name in plain)


def test_scored_padding_is_diagnosed_before_kl_is_negative(train):
    run = train("trl-0.4.4")
    finding = find_negative_kl(run)
    assert run.signals()["kl"].min() > -1
    assert (finding.severity, finding.cause) == ("warning", "padding-after-eos")
    tokens = run.table("tokens")
    is_eos = tokens["token_id"] == 0
    after_eos = is_eos.groupby(tokens["rollout_id"]).cumsum() - is_eos > 0
    assert after_eos.equals(tokens["role"] == "padding") and tokens["trained"].all()


def test_fixed_version_has_no_padding(train):
    run = train("trl-0.4.7")
    assert "stop" in set(run.table("rollouts")["finish_reason"])
    assert "negative-kl" in diagnose(run).clear


def test_ignored_eos_is_not_followed_by_padding(train):
    run = train("trl-0.4.4", 'generation={"eos_token_id": -1, "temperature": 100.0}')
    assert run.rows("SELECT 1 FROM tokens WHERE token_id = 0")
    assert set(run.table("tokens")["role"]) == {"generated"}
    assert set(run.table("rollouts")["finish_reason"]) == {"length"}


def test_crash_ends_run_with_its_error(train):
    info = train("trl-0.4.4", "crash_step=3", code=1).info()
    assert (info.status, info.last_step) == ("failed", 2)
    assert "the classifier is down" in info.ending


def test_step_that_crashes_keeps_its_rollouts(train):
    run = train("trl-0.4.4", "gamma=null", code=1)
    assert (run.info().status, run.info().last_step) == ("failed", 0)
    assert len(run.table("rollouts", step=1)) == 16


def test_newer_ppo_trainer_is_not_hooked(get_trainer_python, record, tmp_path):
    check = "import trl; assert trl.PPOTrainer.__init__.__code__.co_filename.endswith('trainer.py')"
    done = record("run", get_trainer_python("trl-0.24"), "-c", check, cwd=tmp_path)
    assert done.returncode == 0 and "cannot record" not in done.stderr, done.stderr
