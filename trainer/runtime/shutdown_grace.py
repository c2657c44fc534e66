"""Letting a rank reach its checkpoint although its launcher would kill it first.

After SIGINT or SIGTERM, `accelerate launch` and `torchrun` wait 30 seconds and then send SIGKILL
to each rank's process group. A step and a checkpoint of a large model take longer, and a rank
cannot change that timeout. So the launched process becomes a proxy for a child in another group.
"""

import os
import signal
import threading
import time

SHUTDOWN_TIMEOUT_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
SHUTDOWN_TIMEOUT_SECONDS = 600
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def extend_shutdown_timeout() -> None:
    """Under a launcher with the default timeout, fork, and return only in the child.

    Call this before any thread starts.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ or SHUTDOWN_TIMEOUT_VARIABLE in os.environ:
        return
    read_descriptor, write_descriptor = os.pipe()
    if child_pid := os.fork():
        _run_proxy(child_pid, write_descriptor)
    os.close(write_descriptor)
    os.setsid()
    threading.Thread(target=_exit_after_proxy, args=[read_descriptor], daemon=True).start()


def _run_proxy(child_pid: int, write_descriptor: int) -> None:
    """Forward signals to the child, and exit as it does."""

    def forward_signal(number: int, _: object) -> None:
        if number in _STOP_SIGNALS:
            os.write(write_descriptor, b"\0")
        os.kill(child_pid, number)

    for number in (*_STOP_SIGNALS, *_OTHER_SIGNALS):
        signal.signal(number, forward_signal)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    os._exit(exit_code if exit_code >= 0 else 128 - exit_code)


def _exit_after_proxy(read_descriptor: int) -> None:
    """When the proxy dies, kill this process: at once, unless it was asked to stop before."""
    with open(read_descriptor, "rb") as pipe:
        if pipe.read():
            time.sleep(SHUTDOWN_TIMEOUT_SECONDS)
    os.killpg(0, signal.SIGKILL)
