"""Real-world logs: notebooks, pasted tables, custom loops and other trainers."""

import io
import json
import sys

import pytest

from diagnosis import diagnose
from rollscope.metric_mapping import name_inference
from rollscope_core.command_line import invoke_command
from tests.workbench.importers import logs
from workbench.cli import diagnose_command
from workbench.importers import mapping_overrides

STEPS = range(1, 5)
REWARDS = {step: step / 10 for step in STEPS}
HTML = "<table><tr><th>Step</th><th>Training Loss</th><th>reward</th></tr>{}</table>".format(
    "".join(f"<tr><td>{s}</td><td>0.0</td><td>{r}</td></tr>" for s, r in REWARDS.items())
)


def format_each_step(template):
    return "".join(
        template.replace("STEP", str(s)).replace("REWARD", str(r)) for s, r in REWARDS.items()
    )


def make_notebook(output):
    return json.dumps({"cells": [{"cell_type": "code", "source": [], "outputs": [output]}]})


FILES = {
    "table.ipynb": make_notebook({"output_type": "display_data", "data": {"text/html": [HTML]}}),
    "printed.ipynb": make_notebook(
        {
            "output_type": "stream",
            "text": format_each_step("step STEP | avg_reward REWARD | loss 1\n"),
        }
    ),
    "epochs.log": format_each_step(
        "Epoch:[1/1](STEP/900), Reward: REWARD, KL_ref: 0.1, Actor Loss: 0.2\n"
    ),
    "copied.txt": "Step\tTraining Loss\treward\n"
    + format_each_step("STEP\t0\tREWARD\n")
    + "2 + 3\n1 2 3\nOK\n",
    "spaced.log": format_each_step("step STEP reward REWARD kl 1e-06 lr 1e-08\n"),
    "pasted.md": "| Step | Training Loss | reward |\n|--|--|--|\n"
    + format_each_step("| STEP | 0 | REWARD |\n"),
    "nested.json": json.dumps(
        {"config": {"lr": 1}, "steps": [{"step": s, "mean_reward": r} for s, r in REWARDS.items()]}
    ),
    "underscores.csv": "_step,critic_score_mean,actor_pg_loss\n"
    + format_each_step("STEP,REWARD,0\n"),
    "nemo.log": format_each_step(
        "===== Step STEP/100 =====\nTraining Results:\n  • Loss: 0.1\n  • Avg Reward: REWARD\n"
    ),
    "easyr1.log": format_each_step(
        "Step STEP\nactor:\n  pg_loss: 0.1\nreward:\n  overall: REWARD\n"
    ),
    "tinker.jsonl": format_each_step(
        '{"step": STEP, "env/all/reward/total": REWARD, "optim/entropy": 1}\n'
    ),
    "tinker.log": format_each_step(
        "        Step STEP\n┏━━━━━━━━┳━━━━━━━┓\n┃ Metric ┃ Value ┃\n┡━━━━━━━━╇━━━━━━━┩\n"
        "│ env/all/reward/total │ REWARD │\n│ optim/entropy │ 0.5 │\n└────────┴───────┘\n"
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_yields_its_rewards(imported, name):
    assert imported(FILES[name], name).curve("reward") == REWARDS


def test_signals_are_inferred_from_names():
    names = ["avgReward", "kl_div", "val_acc", "total_tokens", "gradient_norm", "reward_weight"]
    assert name_inference.infer_signals(names) == {
        "reward": "avgReward",
        "kl_token": "kl_div",
        "eval_reward": "val_acc",
        "grad_norm": "gradient_norm",
    }


def test_inference_is_reported_and_a_saved_override_applies(imported, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    table = "step,avg_reward,points,entropy\n" + format_each_step("STEP,7,REWARD,1\n")
    assert "avg_reward is reward" in imported(table, "a.csv").notes

    expected_mapping = {"reward": "avg_reward", "entropy": "entropy"}
    mapping_overrides.save_mapping(
        mapping_overrides.as_map(expected_mapping, {"reward": "points", "entropy": None}), "mine"
    )

    run = imported(table, "a.csv")
    assert (run.curve("reward"), list(run.signals())) == (REWARDS, ["reward"])
    assert imported(logs.make_verl_log(STEPS)).signals().keys() >= {"reward", "entropy"}


def test_one_of_several_appended_runs_is_imported(imported):
    def format_run(steps, reward):
        return logs.format_jsonl({"step": s, "reward": reward} for s in range(1, steps + 1))

    text = format_run(3, 0.1) + format_run(30, 0.2) + format_run(4, 0.3)
    longest, last = imported(text, "a.jsonl"), imported(text, "a.jsonl", select="#3")

    assert list(longest.curve("reward").values()) == [0.2] * 30 and "--select" in longest.notes
    assert list(last.curve("reward").values()) == [0.3] * 4


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("AssertionError: failed to get register_center_actor", "start-up"),
        ("OSError: [Errno 28] No space left on device", "disk-full"),
        ("ray.exceptions.OutOfMemoryError: the node is running low on memory", "host-memory"),
        ("torch.OutOfMemoryError: CUDA out of memory", "out-of-memory"),
    ],
)
def test_log_with_only_crash_names_its_kind(imported, error, cause):
    text = (
        f'Traceback (most recent call last):\n  File "verl/main_ppo.py", line 1, in main\n{error}\n'
    )
    assert [(f.rule, f.cause) for f in diagnose(imported(text)).problems] == [("crash", cause)]


def test_metric_with_no_known_name_explains_collapse(imported):
    rows = (
        {"step": s, "reward": 0.05 if s > 30 else 0.5, "tool_timeouts": 40 * (s > 30), "gpus": 8}
        for s in range(1, 51)
    )
    top_finding = diagnose(imported(logs.format_jsonl(rows), "a.jsonl")).worst

    assert (top_finding.rule, top_finding.cause) == ("reward-collapse", "failing-service")
    assert [(c.name, c.before, c.after) for c in top_finding.changed_with] == [
        ("tool_timeouts", 0, 40)
    ]


def test_pasted_text_is_diagnosed_on_one_screen(monkeypatch, capsys):
    rows = "".join(f"{s}\t0\t{0.05 if s > 30 else 0.5}\n" for s in range(1, 51))

    def run_diagnose(*flags):
        text = f"Step\tTraining Loss\treward\n{rows}".encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
        assert invoke_command(diagnose_command.main, "diagnose", ["-", *flags]) == 1
        return capsys.readouterr().out

    brief = run_diagnose()
    assert brief.startswith("The run declined") and len(brief.splitlines()) <= 24
    assert "↑ step 31" in brief and "the mean reward fell from 0.5 to 0.05" in brief
    assert "skipped  " not in brief and "skipped  " in run_diagnose("--all")


def test_per_epoch_step_counter_is_one_run(imported):
    text = "".join(
        f"Epoch {epoch}/2, Step {step}/2, Reward: {REWARDS[2 * epoch + step - 2]}, Loss: 1\n"
        + "Validation accuracy: 0.5\n" * (step == 2)
        for epoch in (1, 2)
        for step in (1, 2)
    )
    run = imported(text)
    assert (run.curve("reward"), run.curve("eval_reward")) == (REWARDS, {2: 0.5, 4: 0.5})


def test_thousands_separators_and_running_totals(imported):
    lines = (
        f"step {s * 500:,} | total_reward {s} | loss 1 | tokens {s * 999:,}\n" for s in range(1, 41)
    )
    run = imported("".join(lines))
    assert (run.curve("tokens", "metrics")[20_000], list(run.signals())) == (39_960, ["loss"])


def test_leak_is_the_root_of_the_kill_it_causes(imported):
    lines = (f"step {s} | reward 0.5 | rss_mb {4000 + 900 * s}\n" for s in range(1, 41))
    result = diagnose(imported("".join(lines) + "run.sh: line 4: 31337 Killed   python a.py\n"))
    assert [(f.rule, f.follows) for f in result.problems] == [
        ("memory-leak", None),
        ("crash", "memory-leak"),
    ]
