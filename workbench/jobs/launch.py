"""Starting and stopping trainers. They are detached, so they outlive the app."""

import contextlib
import itertools
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
from filelock import FileLock
from pydantic import TypeAdapter

from rollscope import InputError, run_directory
from rollscope.atomic_write import write_atomically
from rollscope.records import Event
from rollscope.secrets import redact_text
from rollscope.spool.writer import report_event
from rollscope_core.command_line import ERROR_VARIABLE
from store import Run
from store.catalog import LAUNCH_RECORD, CatalogEntry
from store.read import liveness
from workbench.jobs import console_relay
from workbench.jobs.secret_settings import build_secret_environment, redact_setting
from workbench.server.workspace import is_sample

# -P keeps a trainer.py in the user's directory from hiding the package.
TRAINER_COMMAND = (sys.executable, "-P", "-m", "trainer.run")
RECORDED_FLAG = "--recorded"
"""The launch argument that selects the recorded run's trainer instead of the native one."""
TRUST_CODE_FLAG = "--trust-code"
ACTIVE_STATUSES = ("starting", "running")
_ERROR_FILE = "launch-error.txt"
_RUN_NAME_PATTERN = re.compile(r"\w[\w.+=-]{0,99}")
_LOG_TAIL_BYTES = 32_768


@dataclass(frozen=True)
class _LaunchRecord:
    host: str
    pid: int
    created: float
    """The process's creation time, which distinguishes it from a later one with the same PID."""
    time: float
    log_offset: int
    """The byte offset of this launch's output in the log, which earlier launches share."""
    cancelled: bool = False
    follows: bool = False
    """The process imports a growing log instead of training."""


_RECORD_ADAPTER = TypeAdapter(_LaunchRecord)


def generate_unique_name(output: Path, stem: str) -> str:
    stem = re.sub(r"[^\w.+=-]+", "-", stem).strip(".+=-")[:90] or "run"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not (output / name).exists())


def validate_new_run_directory(output: Path, name: str) -> Path:
    """Validate `name` and return the new run's directory, without creating it."""
    if not _RUN_NAME_PATTERN.fullmatch(name) or len(name.encode()) > 200:
        raise InputError(
            "A run's name is its directory: up to 100 letters, digits and . + = - _, "
            "starting with a letter or digit."
        )
    if (output / name).exists():
        raise InputError(f"{output / name} already exists. Choose another name.")
    return output / name


def start_trainer(
    run: Path,
    arguments: Sequence[str],
    *,
    resume: bool = False,
    environment: Mapping[str, str] | None = None,
    directory: str | None = None,
) -> None:
    """Start a detached trainer with `arguments`, logging to the directory `run`."""
    if is_sample(run):
        raise InputError("Sample runs are read-only. Fork this one instead.")
    try:
        run.mkdir(parents=True, exist_ok=resume)
        environment = {
            **build_secret_environment(arguments),
            **reset_error_file(run),
            **(environment or {}),
        }
        started = time.time()
        log = run / run_directory.LOG
        offset = log.stat().st_size if log.exists() else 0
        process, create_time = spawn_detached(
            build_trainer_command(arguments), log, environment, directory
        )
        _write_launch_record(
            run, _LaunchRecord(socket.gethostname(), process.pid, create_time, started, offset)
        )
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot launch into {run}: {error}.") from error


def build_trainer_command(arguments: Sequence[str]) -> list[str]:
    program = (
        (*TRAINER_COMMAND[:-1], "workbench.recording.job")
        if RECORDED_FLAG in arguments
        else TRAINER_COMMAND
    )
    return [*program, *map(redact_setting, arguments)]


def spawn_detached(
    command: Sequence[str], log: Path, environment: Mapping[str, str], directory: str | None = None
) -> tuple[subprocess.Popen[bytes], float]:
    """Start a detached process with a redacted `log`. Return it with its creation time."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            console_relay.wrap_command(command, log),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **environment},
            cwd=directory,
            start_new_session=True,
        )
    create_time = psutil.Process(process.pid).create_time()  # Before it can be reaped.
    threading.Thread(target=process.wait, daemon=True).start()
    return process, create_time


def reset_error_file(directory: Path) -> dict[str, str]:
    """Remove the previous launch's error, and return the variable that names its file."""
    (directory / _ERROR_FILE).unlink(missing_ok=True)
    return {ERROR_VARIABLE: str(directory.absolute() / _ERROR_FILE)}


def register_follower(run: Path) -> None:
    """Register this process as the one that follows a log into `run`, so that it can be stopped."""
    run.mkdir(parents=True, exist_ok=True)
    with FileLock(run / f"{LAUNCH_RECORD}.lock"):
        record = _read_launch_record(run)
        if record and record.pid != os.getpid() and _find_process(record):
            activity = "following a log" if record.follows else "training"
            raise InputError(
                f"PID {record.pid} is already {activity} into {run}. Stop it under Runs, "
                "or choose another directory."
            )
        create_time = psutil.Process().create_time()
        _write_launch_record(
            run,
            _LaunchRecord(
                socket.gethostname(), os.getpid(), create_time, time.time(), 0, follows=True
            ),
        )


def is_follower(run: Path) -> bool:
    record = _read_launch_record(run)
    return record is not None and record.follows and _find_process(record) is not None


def stop_run(run: Path) -> None:
    """Stop a run at a checkpoint if it is training, and at once if it is still loading."""
    record = _read_launch_record(run)
    if liveness.read_live_heartbeat(run) and run_directory.is_run(run):
        Run(run).request_stop()
    elif record and (process := _find_process(record)):
        _write_launch_record(run, replace(record, cancelled=True))
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()


def kill_trainer(run: Path) -> None:
    """Kill a trainer whose step hangs, with its children. The run can still be resumed."""
    heartbeat = liveness.read_live_heartbeat(run)
    if heartbeat is None:
        return
    if not heartbeat.is_local:
        location = (
            "in another container"
            if heartbeat.host == socket.gethostname()
            else f"on {heartbeat.host}"
        )
        raise InputError(f"The trainer is {location}. Kill it there: kill -9 {heartbeat.pid}")
    try:
        trainer = psutil.Process(heartbeat.pid)
        # A heartbeat is only a file, and could name any process.
        lock = (run / run_directory.TRAINER_LOCK).resolve()
        if not any(Path(file.path) == lock for file in trainer.open_files()):
            raise InputError(f"PID {heartbeat.pid} is not writing {run}, so it was not killed.")
        process_tree = [trainer, *trainer.children(recursive=True)]
        for process in process_tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    except psutil.NoSuchProcess:
        return
    except psutil.AccessDenied as error:
        raise InputError(
            f"PID {heartbeat.pid} belongs to another user. Ask them to kill it."
        ) from error
    message = f"Forced to stop in {heartbeat.phase} of step {heartbeat.step}, without a checkpoint."
    details = {"reason": "request"} | (
        {"stack": "\n".join(heartbeat.stack)} if heartbeat.stack else {}
    )
    with contextlib.suppress(OSError):
        report_event(
            run,
            Run(run).get_latest_attempt(),
            Event("stop", message, heartbeat.step, details=details),
        )


def was_cancelled(run: Path) -> bool:
    """Whether the latest launch was stopped while it loaded."""
    record = _read_launch_record(run)
    return record is not None and record.cancelled


def is_alive(run: Path) -> bool:
    record = _read_launch_record(run)
    return record is not None and _find_process(record) is not None


def read_launch_error(directory: Path) -> str | None:
    """Return the error that ended the latest launch, if its process wrote one."""
    try:
        return redact_text((directory / _ERROR_FILE).read_text("utf-8", "replace")).strip()
    except OSError:
        return None


def get_pending_status(run: Path) -> str | None:
    """Return `starting`, `cancelled` or `launch failed` if the last launch recorded nothing."""
    record = _read_launch_record(run)
    if record is None:
        return None
    # Checked first, since it may record a step and exit meanwhile.
    alive = _find_process(record) is not None
    if run_directory.is_run(run):
        if liveness.read_live_heartbeat(run):
            return None
        with contextlib.suppress(OSError):
            written_paths = [run / run_directory.STORE, *(run / run_directory.SPOOL).glob("*")]
            if max(path.stat().st_mtime for path in written_paths) > record.time:
                return None
    return "starting" if alive else "cancelled" if record.cancelled else "launch failed"


def get_lifecycle_key(run: Path) -> object:
    """Return a value that changes when the run starts, begins training or ends."""
    return (
        get_pending_status(run),
        run_directory.is_run(run),
        liveness.read_live_heartbeat(run) is not None,
    )


def get_status(entry: CatalogEntry) -> str:
    if entry.error:
        return "unreadable"
    return get_pending_status(entry.path) or (entry.info.status if entry.info else "starting")


def get_launch_time(run: Path) -> float | None:
    record = _read_launch_record(run)
    return record.time if record else None


def get_failure_message(run: Path) -> str:
    """Return the latest launch's error, or else the last line of its output."""
    record = _read_launch_record(run)
    last_line = read_log_tail(run, 1, record.log_offset if record else 0)
    return read_launch_error(run) or last_line or "The trainer exited without printing anything."


def read_log_tail(run: Path, line_count: int = 200, offset: int = 0) -> str:
    try:
        with (run / run_directory.LOG).open("rb") as log:
            log.seek(max(0, offset, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            text = log.read().decode(errors="replace")
    except OSError:
        return ""
    text = redact_text(text)
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
    # A progress bar redraws its line after a carriage return. Keep the last version.
    visible_lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return "\n".join([line for line in visible_lines if line.strip()][-line_count:])


def _read_launch_record(run: Path) -> _LaunchRecord | None:
    try:
        return _RECORD_ADAPTER.validate_json((run / LAUNCH_RECORD).read_bytes())
    except (OSError, ValueError):
        return None


def _write_launch_record(run: Path, record: _LaunchRecord) -> None:
    with write_atomically(run / LAUNCH_RECORD, durable=False) as temporary:
        temporary.write_bytes(_RECORD_ADAPTER.dump_json(record))


def _find_process(record: _LaunchRecord) -> psutil.Process | None:
    if record.host != socket.gethostname():
        return None
    try:
        process = psutil.Process(record.pid)
        is_same_process = abs(process.create_time() - record.created) < 1
        return process if is_same_process and process.status() != psutil.STATUS_ZOMBIE else None
    except (psutil.Error, ValueError):
        return None
