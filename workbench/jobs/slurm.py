"""Running a job on Slurm, through submitit."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from rollscope import InputError, run_directory
from workbench.jobs import console_relay

_JOB_ID_FILE = "slurm-job"
_TERMINAL_STATES = frozenset(
    {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"}
)
"""NODE_FAIL and PREEMPTED are excluded, because Slurm may requeue such a job."""
_NO_SUCH_JOB = "Invalid job id"


def require_slurm() -> None:
    if not shutil.which("sbatch"):
        raise InputError("Slurm's sbatch is not on PATH. Use a login node, or leave out --slurm.")


def submit_job(run: Path, command: Sequence[str], options: dict[str, str], directory: str) -> None:
    import submitit
    from submitit.core.utils import FailedJobError

    run.mkdir(exist_ok=True)
    (run / "slurm").mkdir(exist_ok=True)
    (run / "slurm").chmod(0o700)  # The stored command may hold secrets.
    executor = submitit.SlurmExecutor(run / "slurm", max_num_timeout=0)
    executor.update_parameters(job_name=run.name, time=24 * 60, additional_parameters=options)
    # The trainer replaces submitit's process, which would end the job on the time limit warning,
    # SIGUSR2. The signal is ignored until the trainer installs its handler.
    log = shlex.quote(str((run / run_directory.LOG).absolute()))
    command = console_relay.wrap_command(command, run / run_directory.LOG)
    shell_command = (
        f"trap '' USR2; cd {shlex.quote(directory)} && exec {shlex.join(command)} >> {log} 2>&1"
    )
    try:
        job = executor.submit(os.execvp, "sh", ["sh", "-c", shell_command])
    except FailedJobError as error:
        raise InputError(f"Slurm refused the job: {error} Check the --slurm options.") from error
    (run / _JOB_ID_FILE).write_text(job.job_id)


def is_queued(run: Path) -> bool:
    """Return whether the job of `run` is pending or running, and forget the ID of one that ended.

    It uses squeue, which needs no accounting database, and returns True if squeue fails.
    """
    if not (job_id := _read_job_id(run)) or not shutil.which("squeue"):
        return False
    squeue = subprocess.run(["squeue", "-h", "-o%T", "-j", job_id], capture_output=True, text=True)
    if squeue.returncode and _NO_SUCH_JOB not in squeue.stderr:
        return True
    if _TERMINAL_STATES.issuperset(squeue.stdout.split()[:1]):
        (run / _JOB_ID_FILE).unlink(missing_ok=True)
        return False
    return True


def cancel_if_pending(run: Path) -> None:
    if job_id := _read_job_id(run):
        subprocess.run(["scancel", "--state=PENDING", job_id], capture_output=True, check=False)


def _read_job_id(run: Path) -> str | None:
    try:
        text = (run / _JOB_ID_FILE).read_text()
    except OSError:
        return None
    return text if text.isdecimal() else None
