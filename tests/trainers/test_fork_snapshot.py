"""A fork of the installed TRL runs the code as recorded, away from its parent's files."""

import sys

import pytest

from rollscope import InputError
from rollscope.records import Attempt, RunHeader
from store import Run
from store.write.writer import RunWriter
from tests import commands
from workbench.recording import command, fork_launcher, user_code, vllm_server

SCRIPT = """
import datasets, transformers, trl
from graders import compute_reward

config = trl.GRPOConfig(
    output_dir="{scratch}/out", per_device_train_batch_size=4, num_generations=4, max_steps=2,
    max_completion_length=4, save_steps=1, bf16=False, use_cpu=True, report_to="none",
)
trainer = trl.GRPOTrainer(
    transformers.AutoModelForCausalLM.from_pretrained("{model}"), compute_reward, config,
    datasets.Dataset.from_dict({{"prompt": ["a", "b"]}}),
    processing_class=transformers.AutoTokenizer.from_pretrained("{model}/tokenizer"),
)
trainer.train()
trainer.save_model("{scratch}/final")
for path in ("relative.txt", "{project}/absolute.txt", "{scratch}/out/notes.txt"):
    with open(path, "a") as file:
        file.write("written")
"""
GRADER = "def compute_reward(completions, **_):\n    return [{}] * len(completions)\n"


def read_files(*directories):
    return {p: p.read_bytes() for top in directories for p in top.rglob("*") if p.is_file()}


@pytest.mark.slow
def test_fork_runs_recorded_code_in_its_own_directory(tiny_model, tmp_path):
    project, scratch, site = (tmp_path / name for name in ("project", "scratch", "site-packages"))
    (project / "src").mkdir(parents=True)
    script = SCRIPT.format(project=project, scratch=scratch, model=tiny_model)
    (project / "train.py").write_text(script)
    (project / "src/graders.py").write_text(GRADER.format(0.25))
    site.mkdir()  # As an editable install does, it names the original directory.
    (site / "sitecustomize.py").write_text(f"import sys; sys.path.append('{project}/src')")
    variables = {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
    done = commands.run_record("../run", sys.executable, "train.py", cwd=project, **variables)
    assert done.returncode == 0, done.stderr
    (project / "src/graders.py").write_text(GRADER.format(1.0))
    before = read_files(project, scratch)

    done = commands.run_rollscope("fork", "run", "--step=1", "--out=fork", cwd=tmp_path)
    fork = tmp_path / "fork"

    assert done.returncode == 0, done.stderr
    assert Run(fork).table("rollouts")["reward"].tolist() == [0.25] * 4
    assert read_files(project, scratch) == before
    assert sorted(path.name for path in read_files(fork / "workdir")) == [
        *("absolute.txt", "relative.txt")
    ]
    assert (fork / "output/notes.txt").exists() and (fork / "output/final/config.json").exists()


@pytest.fixture
def open_legacy_run(tmp_path, monkeypatch):
    """Opens a TRL run without a snapshot, whose command prints a file and overwrites another."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.sh").write_text("cat version.txt; echo fork > result.txt")
    (tmp_path / "version.txt").write_text("today\n")

    def open_run(**settings):
        launch = command.create_command(["sh", "train.sh"]).to_signed_metadata(tmp_path / "run")
        launch.pop("code_snapshot", None)
        writer, config = RunWriter(tmp_path / "run"), {"source_config": settings}
        writer.create_run(RunHeader("run", config, "trl"), Attempt(0, config, launch=launch))
        (tmp_path / "result.txt").write_text("parent")
        return writer

    return open_run


@pytest.mark.slow
def test_run_without_a_snapshot_forks_the_current_code(open_legacy_run, tmp_path):
    open_legacy_run().close()
    done = commands.run_rollscope("fork", "run", "--out=fork", cwd=tmp_path)

    assert user_code.NO_SNAPSHOT_NOTE in done.stderr and done.stdout == "today\n"
    assert (tmp_path / "result.txt").read_text() == "parent"


@pytest.mark.slow
def test_fork_is_refused_the_vllm_server_of_its_live_parent(open_legacy_run, tmp_path):
    settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": "http://[::1]:9"}
    with open_legacy_run(**settings), pytest.raises(InputError, match="vllm_server_base_url="):
        fork_launcher.fork_run(Run(tmp_path / "run"), None, {}, tmp_path / "fork")

    assert not (tmp_path / "fork").exists()


@pytest.mark.slow
def test_forks_lock_a_shared_vllm_server():
    def abort_wait(message):
        raise TimeoutError(message)

    by_host = {"use_vllm": True, "vllm_server_host": "0.0.0.0", "vllm_server_port": 9}
    by_url = {"use_vllm": True, "vllm_server_base_url": "http://localhost:9"}
    first, second = map(vllm_server.get_server_address, (by_host, by_url))
    with vllm_server.lock_server(first, abort_wait):
        with vllm_server.lock_server("localhost:10", abort_wait):
            pass
        with (
            pytest.raises(TimeoutError, match="Waiting"),
            vllm_server.lock_server(second, abort_wait),
        ):
            pass
