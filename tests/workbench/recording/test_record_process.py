"""`rollscope record` as a process: signals, terminals, restarts, full disks and secrets."""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import termios
import time

import psutil
import pytest

from diagnosis import diagnose
from rollscope import run_directory
from store import Run
from tests import commands
from workbench.jobs import job_set, launch
from workbench.reports import html_report

pytestmark = pytest.mark.slow
KEY = "k8Zq41xPw0m3Rt77"
TIMEOUT_SECONDS = 120
PRELUDE = """
import os, signal, sys, time
from pathlib import Path

def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.02)

def log_counted(step):
    print({"loss": 0.5, "reward": step / 100, "grad_norm": 1.0, "epoch": step / 50})

def log_numbered(step):
    print(f"step:{step} - critic/score/mean:{step / 100} - actor/grad_norm:1.0 - actor/lr:0.1")
"""


def build_command(directory, source, *arguments):
    (directory / "train.py").write_text(PRELUDE + source)
    return [
        *commands.ROLLSCOPE,
        "record",
        "--out=run",
        *arguments,
        "--",
        sys.executable,
        "train.py",
    ]


@contextlib.contextmanager
def start_process(command, directory, **options):
    options = {"stdout": subprocess.PIPE, "text": True} | options
    with subprocess.Popen(command, cwd=directory, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def read_rewards(run):
    return {step: round(value * 100) for step, value in run.signals()["reward"].items()}


def test_trainer_survives_sigkill_of_record(tmp_path):
    source = "print('ready'); wait_for_file('go')\nfor n in range(50_000): print(n)"
    with start_process(build_command(tmp_path, source), tmp_path) as process:
        process.stdout.readline()
        process.kill()
        process.wait()
        (tmp_path / "go").touch()

        assert process.stdout.read().endswith("\n49999\n")
    assert (tmp_path / "run/train.log").read_text().endswith("\n49999\n")


def test_trainer_survives_sigkill_of_the_relay(tmp_path):
    source = "print('ready'); wait_for_file('go'); print('done')"
    with start_process(build_command(tmp_path, source), tmp_path) as process:
        process.stdout.readline()
        (relay,) = (p for p in psutil.Process(process.pid).children() if "relay" in p.cmdline())
        relay.kill()
        psutil.wait_procs([relay], timeout=1)
        (tmp_path / "go").touch()

        assert (process.stdout.read(), process.wait()) == ("done\n", 0)


def test_each_signal_arrives_once(tmp_path):
    source = """
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
print("ready"); wait_for_file("go")
"""
    with start_process(build_command(tmp_path, source), tmp_path) as process:
        process.stdout.readline()

        def signal_each_process(pid, number):  # As Slurm does.
            for member in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
                member.send_signal(number)

        senders = {
            signal.SIGTERM: os.killpg,
            signal.SIGINT: os.killpg,
            signal.SIGUSR1: signal_each_process,
            signal.SIGUSR2: os.kill,
        }
        for number, send in senders.items():
            os.kill(process.pid, signal.SIGSTOP)  # So that a second delivery cannot coalesce.
            send(process.pid, number)
            time.sleep(0.1)
            os.kill(process.pid, signal.SIGCONT)
            assert int(process.stdout.readline()) == number
        time.sleep(1)
        (tmp_path / "go").touch()

        assert (process.stdout.read(), process.wait()) == ("", 0)


def test_trainer_keeps_its_terminal(tmp_path):
    source = """
sizes = [tuple(os.get_terminal_size(fd)) for fd in (0, 1, 2)]
Path("sizes").write_text(str(sizes)); Path("line").write_text(input("prompt"))
"""
    master, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (31, 97))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    take_terminal = {"preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY)}
    os.write(master, b"typed\n")
    with start_process(build_command(tmp_path, source), tmp_path, **streams, **take_terminal) as p:
        assert p.wait() == 0

    assert (tmp_path / "sizes").read_text() == str([(97, 31)] * 3)
    assert (tmp_path / "line").read_text() == "typed" and b"prompt" in os.read(master, 4096)
    os.close(master)
    os.close(terminal)


def test_blocked_log_does_not_block_the_trainer(tmp_path):
    """The log is a FIFO that nobody reads until the trainer has written all of its output."""
    os.mkfifo(tmp_path / "log")
    source = "import sys; sys.stdout.write('line\\n' * 2**21); open('done', 'w')"
    with os.fdopen(os.open(tmp_path / "log", os.O_RDONLY | os.O_NONBLOCK), "rb") as log:
        launch.spawn_detached([sys.executable, "-c", source], tmp_path / "log", {}, str(tmp_path))
        wait_until((tmp_path / "done").exists)
        os.set_blocking(log.fileno(), True)

        assert log.read() == b"line\n" * 2**21


@pytest.mark.parametrize("log", ["log_counted", "log_numbered"])
def test_requeued_command_continues_its_run(tmp_path, log):
    source = f"""
resumed = Path("checkpoint").exists()
for step in range(5, 11) if resumed else range(1, 7):
    {log}(step); print("\\r50%", end="\\r", file=sys.stderr)
if not resumed:
    Path("checkpoint").touch(); os.kill(os.getpid(), signal.SIGKILL)
"""
    command = build_command(tmp_path, source)
    codes = [commands.run(*command, cwd=tmp_path).returncode for _ in range(3)]
    run = Run(tmp_path / "run")

    assert codes == [137, 0, 2] and run.info().status == "finished"
    assert read_rewards(run) == {step: step for step in range(1, 11)}
    assert list(run.table("steps")["attempt"]) == [1] * 4 + [2] * 6


@pytest.mark.parametrize("log", ["log_counted", "log_numbered"])
def test_steps_that_a_killed_record_left_in_the_log_are_recovered(tmp_path, log):
    source = f"""
if Path("go").exists():
    for step in range(7, 11): {log}(step)
else:
    for step in (1, 2, 3): {log}(step)
    wait_for_file("go")
    for step in (4, 5, 6, 7): {log}(step)
"""
    command = build_command(tmp_path, source)
    with start_process(command, tmp_path, stdout=subprocess.DEVNULL) as process:
        wait_until(
            lambda: (
                run_directory.is_run(tmp_path / "run") and Run(tmp_path / "run").info().last_step
            )
        )
        process.kill()
        (tmp_path / "go").touch()
        wait_until(lambda: commands.run(*command, cwd=tmp_path).returncode == 0)

    assert read_rewards(Run(tmp_path / "run")) == {step: step for step in range(1, 11)}


def test_resume_records_the_steps_of_another_command(tmp_path):
    source = "for step in range(int(sys.argv[1]), int(sys.argv[2])): log_counted(step)"
    commands.run(*build_command(tmp_path, source), 1, 4, cwd=tmp_path)
    commands.run(*build_command(tmp_path, source, "--resume"), 4, 7, cwd=tmp_path)

    assert read_rewards(Run(tmp_path / "run")) == {step: step for step in range(1, 7)}


def test_second_command_is_refused_and_a_second_node_is_not(tmp_path):
    source = "print('ready'); wait_for_file('go')\nfor step in (1, 2, 3): log_counted(step)"
    other = [sys.executable, "-c", PRELUDE + "log_counted(77)"]
    with start_process(build_command(tmp_path, source), tmp_path) as process:
        process.stdout.readline()
        rejected_process = commands.run_record("run", *other, cwd=tmp_path)
        second_node = commands.run_record("run", *other, cwd=tmp_path, SLURM_PROCID="1")
        (tmp_path / "go").touch()
        process.communicate()

    assert rejected_process.returncode == 2 and "still training" in rejected_process.stderr
    assert second_node.returncode == 0 and "0.77" in (tmp_path / "run/train.log.1").read_text()
    assert read_rewards(Run(tmp_path / "run")) == {1: 1, 2: 2, 3: 3}


@pytest.mark.parametrize("last_full_step", [200, 300])
def test_steps_logged_during_a_full_disk_keep_their_numbers(tmp_path, last_full_step):
    """RLIMIT_FSIZE simulates the full disk, since it needs no mount."""
    source = f"""
import psutil, resource
def limit_recorder(size):
    recorder = psutil.Process(os.getppid())
    for process in (recorder, *recorder.children()):
        process.rlimit(resource.RLIMIT_FSIZE, (size, -1))
for step in range(1, 301):
    if step == 8:
        time.sleep(0.2); limit_recorder(os.path.getsize("run/train.log") + 10)
    log_counted(step)
    if step == {last_full_step}:
        time.sleep(2.5)
        if step < 300:
            limit_recorder(-1)
        else:
            psutil.Process(os.getppid()).rlimit(resource.RLIMIT_FSIZE, (-1, -1))
"""
    done = commands.run(*build_command(tmp_path, source), cwd=tmp_path)
    run = Run(tmp_path / "run")

    assert done.returncode == 0 and read_rewards(run) == {step: step for step in range(1, 301)}
    assert "missing-steps" not in [finding.rule for finding in diagnose(run).problems]


def test_printed_secrets_of_the_command_and_its_code_reach_no_file(tmp_path):
    source = f"""
JUDGE_API_KEY = "{KEY[::-1]}"
log_counted(1); log_counted(2); print("using", sys.argv[2], JUDGE_API_KEY)
raise OSError(f"401 for {{sys.argv[2]}}")
"""
    commands.run(*build_command(tmp_path, source), "--judge-key", KEY, cwd=tmp_path)
    run = Run(tmp_path / "run")
    files = [path.read_bytes().decode("latin") for path in run.path.rglob("*") if path.is_file()]
    texts = [str(run.rows("FROM events")), html_report.render_html(run, []), *files]

    assert run.info().ending == "OSError: 401 for [hidden]"
    assert not [text for text in texts if KEY in text or KEY[::-1] in text]


def test_log_of_a_workbench_launch_is_redacted(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text(f"task:\n  options:\n    openai_key: {KEY[::-1]}\n")
    source = f"print('using {KEY[:8]}' '{KEY[8:]}', open('config.yaml').read().split()[-1], 'end')"
    monkeypatch.setattr(launch, "TRAINER_COMMAND", (sys.executable, "-c", source))
    arguments = ["config.yaml", f"task.options.api_key={KEY}"]
    launch.start_trainer(tmp_path / "run", arguments, directory=str(tmp_path))
    wait_until(lambda: "end" in launch.read_log_tail(tmp_path / "run"))

    assert (tmp_path / "run/train.log").read_text() == "using [hidden] [hidden] end\n"


def test_secret_of_an_older_batch_file_is_removed(tmp_path):
    jobs = [{"name": "job", "arguments": ["pocket-grpo", f"task.options.api_key={KEY}", "seed=1"]}]
    plan = {"format_version": 1, "jobs": jobs, "resources": {}, "directory": str(tmp_path)}
    (tmp_path / "batch.json").write_text(json.dumps(plan))
    (job,) = job_set.read_job_set(tmp_path).jobs

    assert job.arguments == ["pocket-grpo", "task.options.api_key=[hidden]", "seed=1"]
    assert KEY not in (tmp_path / "batch.json").read_text()
