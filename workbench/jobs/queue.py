"""The job queue. Jobs outlive the queue process, and a new queue resumes its work."""

import contextlib
import json
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from rollscope import InputError, run_directory
from workbench.experiments import design
from workbench.jobs import job_set, launch, slurm
from workbench.jobs.job_set import Job, JobSet, State
from workbench.jobs.secret_settings import (
    SECRETS_VARIABLE,
    build_secret_environment,
    list_redacted_keys,
    select_secret_settings,
)

_MAX_STARTS = 3
"""The maximum starts of a job per queue, so that a job that is always killed cannot loop."""
_SLOT_FILE = "slot"
_RESTART_OPTION = "--restart="


def run_queue(
    path: Path,
    report: Callable[[str], object],
    secrets: Sequence[str] = (),
    trusted: bool = False,
    restarts: Sequence[str] = (),
) -> dict[str, State]:
    """Train until every job has ended or the queue is cancelled, and return their states.

    `secrets` supplies the redacted settings. `trusted` passes `--trust-code` to the jobs.
    `restarts` names failed or stopped jobs to start again.
    """
    path, manifest = path.absolute(), job_set.read_job_set(path)
    if restarts or list_unfinished_jobs(path):
        manifest = insert_secrets(manifest, secrets)
    try:
        with FileLock(path / job_set.LOCK_FILE, timeout=2):
            (path / job_set.CANCELLED_FILE).unlink(missing_ok=True)
            states = _schedule_jobs(path, manifest, report, trusted, restarts)
            if (path / design.FILE).exists() and {*states.values()} <= {*job_set.TERMINAL_STATES}:
                from workbench.experiments.paired import (
                    conclude_experiment,
                )  # SciPy is slow to import.

                conclude_experiment(path)
            return states
    except Timeout as error:
        raise InputError(f"A queue is already working on {path}. Wait, or cancel it.") from error


def list_unfinished_jobs(path: Path) -> list[str]:
    names = (job.name for job in job_set.read_job_set(path).jobs)
    return [
        name
        for name in names
        if job_set.get_job_state(path / name)[0] not in job_set.TERMINAL_STATES
    ]


def can_restart(run: Path, state: State) -> bool:
    """A job that has checkpoints and no store cannot resume, and a new start would delete them."""
    is_incomplete_copy = not run_directory.is_run(run) and any(
        (run / run_directory.CHECKPOINTS).glob("*")
    )
    return state in ("failed", "stopped") and not is_incomplete_copy


def list_secret_keys(manifest: JobSet) -> list[str]:
    return list_redacted_keys(argument for job in manifest.jobs for argument in job.arguments)


def insert_secrets(manifest: JobSet, secrets: Sequence[str]) -> JobSet:
    provided = {secret.partition("=")[0]: secret for secret in secrets}
    redacted_keys = list_secret_keys(manifest)
    if missing_keys := [key for key in redacted_keys if key not in provided]:
        raise InputError(
            f"{missing_keys[0]} held a secret, which was not stored. Give it again, as "
            f"{missing_keys[0]}=VALUE."
        )
    if unknown_keys := [key for key in provided if key not in redacted_keys]:
        raise InputError(
            f"{unknown_keys[0]} is not a redacted setting, and other settings cannot change."
        )
    jobs = [
        Job(name=job.name, arguments=[provided.get(a.partition("=")[0], a) for a in job.arguments])
        for job in manifest.jobs
    ]
    return manifest.model_copy(update={"jobs": jobs})


def start_detached_queue(
    path: Path, secrets: Sequence[str] = (), trusted: bool = False, restarts: Sequence[str] = ()
) -> None:
    """Run the queue of `path` in a detached process."""
    command = [sys.executable, "-P", "-m", __name__, str(path)]
    command += [launch.TRUST_CODE_FLAG] if trusted else []
    command += [f"{_RESTART_OPTION}{name}" for name in restarts]
    process, _ = launch.spawn_detached(
        command, path / job_set.LOG_FILE, {SECRETS_VARIABLE: json.dumps(secrets)}
    )
    while process.poll() is None and not job_set.has_live_queue(path):
        time.sleep(0.1)


def cancel_queue(path: Path) -> None:
    """Stop the running jobs at a checkpoint. A later queue resumes them."""
    jobs = job_set.read_job_set(path).jobs
    (path / job_set.CANCELLED_FILE).touch()
    for job in jobs:
        if job_set.get_job_state(path / job.name)[0] == "running":
            _stop_job(path / job.name)


def _schedule_jobs(
    path: Path,
    manifest: JobSet,
    report: Callable[[str], object],
    trusted: bool,
    restarts: Sequence[str],
) -> dict[str, State]:
    states: dict[str, State] = {
        job.name: "interrupted"
        for job in manifest.jobs
        if job.name in restarts
        and can_restart(path / job.name, job_set.get_job_state(path / job.name)[0])
    }
    starts: Counter[str] = Counter()
    while True:
        for job in manifest.jobs:
            if states.get(job.name, "running") == "running":
                current_state, reason = job_set.get_job_state(path / job.name)
                if states.get(job.name) == "running" and current_state != "running":
                    ended_count = (
                        sum(state in job_set.TERMINAL_STATES for state in states.values()) + 1
                    )
                    report(
                        f"{ended_count}/{len(manifest.jobs)} {job.name}: "
                        f"{current_state}. {reason or ''}".strip()
                    )
                states[job.name] = current_state
        running = [path / name for name, state in states.items() if state == "running"]
        startable_jobs = [
            job
            for job in manifest.jobs
            if states[job.name] in ("waiting", "interrupted") and starts[job.name] < _MAX_STARTS
        ]
        if (path / job_set.CANCELLED_FILE).exists():
            startable_jobs = []
            for run in running:
                _stop_job(run)
        if not (running or startable_jobs):
            return states
        for job, gpus in zip(startable_jobs, _list_free_slots(manifest, running), strict=False):
            _start_job(path / job.name, job, manifest, gpus, trusted)
            states[job.name] = "running"
            starts[job.name] += 1
        time.sleep(0.3 if manifest.resources.slurm is None else 5)


def _list_free_slots(manifest: JobSet, running: list[Path]) -> Sequence[str | None]:
    free_count = max(0, manifest.resources.concurrency - len(running))
    if not manifest.resources.gpus:
        return [None] * free_count
    used_slots = Counter(
        (run / _SLOT_FILE).read_text() for run in running if (run / _SLOT_FILE).exists()
    )
    return [*(Counter(manifest.resources.gpus) - used_slots).elements()][:free_count]


def _start_job(run: Path, job: Job, manifest: JobSet, gpus: str | None, trusted: bool) -> None:
    arguments = [
        "--resume",
        str(run),
        "--processes=recorded",
        *select_secret_settings(job.arguments),
    ]
    if launch.RECORDED_FLAG in job.arguments:
        arguments = ["--resume", str(run), launch.RECORDED_FLAG, "--no-guards"]
    if not run_directory.is_run(run):
        shutil.rmtree(run, ignore_errors=True)  # It was killed while loading.
        arguments = [*job.arguments, "--out", str(run)]
    if trusted and not (launch.RECORDED_FLAG in arguments and run_directory.is_run(run)):
        arguments.append(launch.TRUST_CODE_FLAG)
    run.mkdir(exist_ok=True)
    (run / job_set.CANCELLED_FILE).unlink(missing_ok=True)
    if manifest.resources.slurm is not None:
        # sbatch passes the environment to the job.
        os.environ.update(build_secret_environment(arguments))
        variables = map("=".join, launch.reset_error_file(run).items())  # For the job alone.
        command = ["env", *variables, *launch.build_trainer_command(arguments)]
        slurm.submit_job(run, command, manifest.resources.slurm, manifest.directory)
        return
    threads = max(1, (os.cpu_count() or 1) // manifest.resources.concurrency)
    environment = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
    if gpus is not None:
        (run / _SLOT_FILE).write_text(gpus)
        environment["CUDA_VISIBLE_DEVICES"] = gpus
    directory = manifest.directory if Path(manifest.directory).is_dir() else None
    launch.start_trainer(run, arguments, resume=True, environment=environment, directory=directory)


def _stop_job(run: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        (run / job_set.CANCELLED_FILE).touch()
    slurm.cancel_if_pending(run)
    launch.stop_run(run)


if __name__ == "__main__":
    secret_settings = json.loads(os.environ.pop(SECRETS_VARIABLE, "[]"))
    job_names = [
        argument.removeprefix(_RESTART_OPTION)
        for argument in sys.argv
        if argument.startswith(_RESTART_OPTION)
    ]
    try:
        run_queue(
            Path(sys.argv[1]), print, secret_settings, launch.TRUST_CODE_FLAG in sys.argv, job_names
        )
    except InputError as error:
        sys.exit(f"error: {error}")
