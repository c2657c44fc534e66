"""The supervised warm-up."""

import json

import pytest

from tests.trainer_harness import GRPO, assert_same_tensors, load_tensors, read_column, read_history
from trainer.run import main


@pytest.fixture
def warming(tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"prompt": p, "answer": "cab"}) + "\n" for p in "abcdefgh"))
    return f"{GRPO} data.path={rows} warmup.steps=30 warmup.batch_size=4 warmup.lr=0.01"


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["", "model.lora.rank=4 critic.kind=separate"])
def test_warmup_weights_are_reference_of_run_and_forks(train, warming, extra):
    run = train(f"{warming} {extra} checkpoint.every_steps=2")
    (details,) = read_column(run, "SELECT details FROM events WHERE kind = 'warmup'")
    losses = json.loads(details)["losses"]
    assert len(losses) == 30 and losses[-1] < 0.7 * losses[0]
    assert run.signals()["kl"][1] == pytest.approx(0, abs=1e-5) != run.signals()["kl"][4]
    assert read_column(run, "SELECT DISTINCT step FROM updates ORDER BY 1") == [1, 2, 3, 4]
    for step in (0, 2):
        child = train.fork_run(run, step, name=f"child-{step}")
        assert not read_column(child, "SELECT 1 FROM events WHERE kind = 'warmup'")
        assert read_history(child, step) == read_history(run, step)
        assert_same_tensors(load_tensors(child), load_tensors(run))


@pytest.mark.slow
def test_warmup_learns_answers_and_reruns_in_changed_fork(train, warming):
    run = train(f"{warming} steps=1 sampling.temperature=0.03")
    assert read_column(run, "SELECT mode(response) FROM rollouts") == [" cab"]
    child = train.fork_run(run, 0, "warmup.steps=2")
    assert read_column(child, "SELECT count(*) FROM events WHERE kind = 'warmup'") == [1]


def test_warmup_requires_answers(train, capsys):
    assert main(train.build_arguments("warmup.steps=1", "run")) == 2
    assert "warmup.steps=0" in capsys.readouterr().err
