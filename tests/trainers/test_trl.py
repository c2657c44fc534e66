"""An unchanged TRL script under `rollscope record`: the installed TRL, and older ones."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from diagnosis import diagnose
from store import Run
from tests import commands
from tests.commands import TRL_SCRIPT, run_rollscope

INSTALLED = pytest.param(None, marks=pytest.mark.slow, id="installed")
OLDER = ("trl-0.24", "trl-0.20")


@pytest.fixture
def train(tiny_model, tmp_path):
    def run(*settings, python=sys.executable, launcher=(), name="run", code=0):
        script = (python, *launcher, TRL_SCRIPT, tiny_model, f"{name}-trl", *settings)
        done = commands.run_record(name, *script, cwd=tmp_path)
        assert done.returncode == code, done.stderr[-3000:]
        return Run(tmp_path / name)

    return run


def _inject_at_step(step, code):
    return f"at={json.dumps({step: code})}"


def _read_logged_metric(run, name):
    state = json.loads((run.checkpoints()[4] / "trainer_state.json").read_text())
    return [row[name] for row in state["log_history"] if name in row]


def _run_replay(run, step):
    done = run_rollscope("replay", run.path, f"--step={step}", "--json", cwd=run.path)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def _read_files(directory):
    return {file: file.read_bytes() for file in directory.glob("run*/**/*") if file.is_file()}


@pytest.mark.parametrize("environment", [INSTALLED, *OLDER])
def test_record_attribute_and_fork(train, tiny_model, tmp_path, get_trainer_python, environment):
    python = get_trainer_python(environment) if environment else sys.executable
    settings = ["scale_rewards=false", _inject_at_step(3, "rewards[1] = 500.0")]
    settings += ["per_device_train_batch_size=16", "gradient_accumulation_steps=1"]
    run = train(*settings, python=python)
    commands.run(python, TRL_SCRIPT, tiny_model, "plain", *settings, cwd=tmp_path)
    weights = [tmp_path / f"{name}-final/model.safetensors" for name in ("run-trl", "plain")]
    k3 = "SELECT avg(exp(-kl) + kl - 1) AS k3 FROM tokens GROUP BY step ORDER BY step"

    assert weights[0].read_bytes() == weights[1].read_bytes()
    assert list(run.signals()["reward"]) == pytest.approx(_read_logged_metric(run, "reward"))
    assert list(run.query(k3)["k3"]) == pytest.approx(_read_logged_metric(run, "kl"), abs=1e-5)
    rollouts = run.table("rollouts")
    centered_rewards = rollouts["reward"] - rollouts.groupby("group_id")["reward"].transform("mean")
    assert list(rollouts["advantage"]) == pytest.approx(list(centered_rewards), abs=1e-4)

    replay = _run_replay(run, 3)
    assert replay["grad_norm"] == pytest.approx(_read_logged_metric(run, "grad_norm")[2], rel=1e-3)
    assert replay["rollouts"][0]["reward"] > 400 and not replay["approximate"]
    assert sum(rollout["share"] for rollout in replay["rollouts"]) == pytest.approx(1, abs=1e-3)

    before = _read_files(tmp_path)
    done = run_rollscope(
        "fork", "run", "--step=3", "learning_rate=1e-5", "--out=child", cwd=tmp_path
    )
    child = Run(tmp_path / "child")
    assert "At step 3, the weight change implies a learning rate of 1e-05" in done.stderr
    assert (child.info().fork_step, child.info().changes) == (2, {"learning_rate": [0.003, 1e-5]})
    assert (child.path / "output/notes.txt").read_text() == "trained at 1e-05"
    assert _read_files(tmp_path) == before

    shutil.copy(weights[0], run.checkpoints()[2])  # As a second run with its output_dir would.
    for command in (["fork", "run", "--step=3", "--out=again"], ["replay", "run", "--step=3"]):
        rejected_process = run_rollscope(*command, cwd=tmp_path)
        assert (
            rejected_process.returncode == 2
            and "checkpoint-2 has been overwritten" in rejected_process.stderr
        )


def test_unchanged_fork_repeats_its_parent_and_new_seed_does_not(train, tmp_path):
    parent = train()
    for name, settings in (("same", []), ("other", ["seed=7"])):
        run_rollscope("fork", "run", "--step=2", *settings, f"--out={name}", cwd=tmp_path)
    parent_values, same, other = (
        Run(path).signals()["grad_norm"][4]
        for path in (parent.path, tmp_path / "same", tmp_path / "other")
    )

    assert same == parent_values != other


@pytest.mark.parametrize(
    "settings",
    [
        ['kind="RLOO"'],
        ["lora=true", "temperature=0.7"],
        ["num_iterations=2", 'loss_type="cispo"', "logging_steps=4"],
        ["steps_per_generation=8", 'importance_sampling_level="sequence"', "entropy_coef=0.1"],
        ["mask_truncated_completions=true", 'loss_type="grpo"'],
    ],
    ids=" ".join,
)
def test_replay_matches_for_every_loss_type(train, settings):
    run = train(*settings)
    exact, other = _run_replay(run, 3), _run_replay(run, 4)

    assert exact["grad_norm"] == pytest.approx(exact["recorded_grad_norm"], rel=1e-3)
    assert other["approximate"] and not exact["approximate"]
    assert not run.rows("FROM tokens WHERE trained AND logp_ref IS NULL")
    assert not run.rows("FROM events WHERE kind = 'gap'")


@pytest.mark.parametrize(
    "launcher",
    [
        "-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port=29641",
        "-m accelerate.commands.launch --cpu",
    ],
    ids=["torchrun", "accelerate"],
)
def test_recording_under_a_distributed_launcher(train, launcher):
    run = train(launcher=launcher.split())

    assert len(run.table("rollouts", step=1)) == (32 if "nproc" in launcher else 16)
    assert list(run.signals()["reward"]) == pytest.approx(_read_logged_metric(run, "reward"))
    assert _run_replay(run, 3)["grad_norm"] == pytest.approx(
        _read_logged_metric(run, "grad_norm")[2], rel=1e-3
    )


def test_killed_trainer_keeps_its_steps_and_resumes(train, tmp_path):
    (tmp_path / "flag").touch()
    kill = "os.path.exists('flag') and (os.remove('flag'), os.kill(os.getpid(), 9))"
    run = train(_inject_at_step(4, kill), code=137)

    assert (run.info().last_step, run.info().ending) == (3, "Killed by SIGKILL.")
    assert diagnose(run).problems[0].rule == "crash"
    commands.run(sys.executable, "-m", "workbench.recording.job", "--resume=run", cwd=tmp_path)
    assert list(run.table("steps")["attempt"]) == [1, 1, 2, 2]
    assert run.info().status == "finished"


def test_reward_exception_is_reported_as_the_crash(train):
    run = train(_inject_at_step(3, "raise ValueError('the grader is down')"), code=1)

    assert (run.info().last_step, run.info().ending) == (2, "ValueError: the grader is down")


def test_recorder_exception_records_a_gap_and_training_continues(train):
    fault_code = "import rollscope.token_text as t; t.TokenDecoder.decode_tokens = None"
    run = train(_inject_at_step(3, fault_code))

    assert run.info().status == "finished" and list(run.table("steps")["step"]) == [1, 2, 3, 4]
    assert set(run.table("rollouts")["step"]) == {1, 2}
    assert "missing-steps" in [finding.rule for finding in diagnose(run).problems]


def test_full_disk_records_a_gap_and_training_continues(tiny_model, tmp_path):
    if not shutil.which("unshare") or commands.run("unshare", "-rm", "true", cwd=".").returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    accidents = {2: "os.system('cat /dev/zero > disk/filler')", 4: "os.remove('disk/filler')"}
    small = 'mkdir disk && mount -t tmpfs -o size=20m none disk && "$@" && cp -r disk/run run'
    script = (sys.executable, TRL_SCRIPT, tiny_model, "trl", f"at={json.dumps(accidents)}")
    recording = (*commands.ROLLSCOPE, "record", "--out=disk/run", "--", *script)
    done = commands.run("unshare", "-rm", "sh", "-c", small, "sh", *recording, cwd=tmp_path)
    run = Run(tmp_path / "run")

    assert done.returncode == 0 and Path(tmp_path, "trl-final").is_dir()
    assert list(run.table("steps")["step"]) == [1, 4]
    assert set(run.table("events", kind="gap")["step"]) == {2, 3}


def test_stop_request_ends_training_at_a_checkpoint(train):
    run = train("max_steps=20", _inject_at_step(3, "open('run/stop-requested', 'w')"))

    assert (run.info().stop_reason, run.info().last_step) == ("request", 3)
    assert list(run.checkpoints()) == [2, 3]


def test_unsigned_command_requires_trust_code_flag(train, tmp_path):
    train()
    fork = ("fork", "run", "--step=2", "--out=child")
    rejected_process = run_rollscope(*fork, cwd=tmp_path, XDG_STATE_HOME=str(tmp_path / "stranger"))

    assert rejected_process.returncode == 2 and "train_trl.py" in rejected_process.stderr
    assert not (tmp_path / "child").exists()
    for setting, advice in (("optimizer.lr=1", "learning_rate?"), ("beta=high", "a number")):
        assert advice in run_rollscope(*fork, setting, cwd=tmp_path).stderr


def test_sweep_of_a_recorded_run(train, tmp_path):
    train()
    done = run_rollscope("sweep", "run", "--step=2", "--grid=beta=0.1,0.2", "--out=s", cwd=tmp_path)
    changes = [Run(path.parent).info().changes for path in sorted(tmp_path.glob("s/*/run.duckdb"))]

    assert done.returncode == 0 and changes == [{"beta": [0.02, 0.1]}, {"beta": [0.02, 0.2]}]
