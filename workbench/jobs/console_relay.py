"""The process that reads a trainer's console, passes it on, and keeps it in a redacted log.

It outlives whatever launched the trainer, which therefore never writes to a closed pipe.

    console_relay relay LOG CONTROL_FD SOURCE_FD:TARGET_FD...
    console_relay exec LOG COMMAND...
"""

import contextlib
import fcntl
import json
import os
import select
import signal
import sys
import termios
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from rollscope.secrets import (
    SECRETS_VARIABLE,
    find_command_secrets,
    find_file_secrets,
    register_secrets,
)
from workbench.jobs.console_log import ConsoleLog

LOG_VARIABLE = "ROLLSCOPE_CONSOLE_LOG"
"""The log to which this process's own output is relayed."""
COMMAND = (sys.executable, "-P", "-m", "workbench.jobs.console_relay")
NO_TARGET = -1
JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_PIPE_BYTES = 2**20
_BATCH_BYTES, _BATCH_SECONDS = 2**15, 0.002
_DRAIN_SECONDS, _RESIZE_SECONDS = 2.0, 1.0


def wrap_command(command: Sequence[str], log: Path) -> list[str]:
    """Return a command that runs `command` under the same PID, with its output going to `log`."""
    return [*COMMAND, "exec", str(log.absolute()), *command]


def create_pipe() -> tuple[int, int]:
    read_fd, write_fd = os.pipe()
    with contextlib.suppress(OSError, AttributeError):  # Only Linux can enlarge one.
        fcntl.fcntl(write_fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return read_fd, write_fd


def copy_window_size(terminal_fd: int, pty_fd: int) -> None:
    with contextlib.suppress(termios.error):
        termios.tcsetwinsize(pty_fd, termios.tcgetwinsize(terminal_fd))


def run_relay(log_path: Path, targets: dict[int, int], control: Connection | None) -> None:
    """Copy each source descriptor of `targets` until EOF.

    A message on `control` asks for a flush, and is answered with what the log could not take.
    """
    for number in JOB_SIGNALS:  # Slurm signals every process of a job.
        signal.signal(number, signal.SIG_IGN)
    sys.setswitchinterval(0.0002)  # The redacting thread must not delay this one.
    log, terminals = ConsoleLog(log_path), [source for source in targets if os.isatty(source)]
    while targets or control:
        watched_descriptors = [*targets, *([control.fileno()] if control else [])]
        ready = select.select(watched_descriptors, [], [], _RESIZE_SECONDS)[0]
        for source in targets.keys() & terminals:
            copy_window_size(targets[source], source)
        if _copy_available(targets, log) < _BATCH_BYTES and not terminals:
            time.sleep(_BATCH_SECONDS)  # Waking a reader for each line would slow the writer.
        if control and control.fileno() in ready:
            control = _answer_flush_request(control, targets, log)
    log.flush()


def _answer_flush_request(
    control: Connection, targets: dict[int, int], log: ConsoleLog
) -> Connection | None:
    """Return None once the other end of `control` is closed."""
    try:
        control.recv_bytes()
        deadline = time.monotonic() + _DRAIN_SECONDS  # A background process may go on writing.
        while _copy_available(targets, log) and time.monotonic() < deadline:
            pass
        control.send_bytes(log.flush())
    except (EOFError, OSError):
        return None
    return control


def _copy_available(targets: dict[int, int], log: ConsoleLog) -> int:
    """Return the number of bytes read. A source at EOF is removed from `targets`."""
    byte_count = 0
    for source in select.select(list(targets), [], [], 0)[0]:
        chunk = b""
        with contextlib.suppress(OSError):  # A pseudoterminal reports EOF as EIO.
            chunk = os.read(source, _PIPE_BYTES)
        if chunk:
            _write_all(targets[source], chunk)
            log.append_chunk(source, chunk)
        else:
            del targets[source]
        byte_count += len(chunk)
    return byte_count


def _write_all(target: int, chunk: bytes) -> None:
    """An error, such as from a closed terminal, must not reach the trainer."""
    remaining = memoryview(chunk)
    with contextlib.suppress(OSError):
        while remaining and target != NO_TARGET:
            try:
                remaining = remaining[os.write(target, remaining) :]
            except BlockingIOError:
                select.select([], [target], [])


def _register_launch_secrets(command: Sequence[str]) -> None:
    """Register the secrets of the trainer's settings and config file, which its code may print."""
    settings = json.loads(os.environ.get(SECRETS_VARIABLE, "[]"))
    register_secrets(find_command_secrets([*command, *settings]))
    for argument in command:
        if argument.endswith((".yaml", ".yml")):
            with contextlib.suppress(OSError):
                register_secrets(find_file_secrets(Path(argument).read_text(errors="replace")))


def _exec_with_relay(log_path: Path, command: Sequence[str]) -> None:
    read_fd, write_fd = create_pipe()
    if not os.fork():
        try:
            os.close(write_fd)
            os.setsid()
            if not os.fork():  # The relay must be no child of the command.
                _register_launch_secrets(command)
                run_relay(log_path, {read_fd: NO_TARGET}, None)
        finally:
            os._exit(0)
    os.wait()
    os.dup2(write_fd, 1)
    os.dup2(write_fd, 2)
    os.execvpe(command[0], list(command), os.environ | {LOG_VARIABLE: str(log_path)})


def main() -> None:
    mode, log_path, *arguments = sys.argv[1:]
    if mode == "exec":
        _exec_with_relay(Path(log_path), arguments)
    pairs = (argument.partition(":") for argument in arguments[1:])
    targets = {int(source): int(target) for source, _, target in pairs}
    run_relay(Path(log_path), targets, Connection(int(arguments[0])))


if __name__ == "__main__":
    main()
