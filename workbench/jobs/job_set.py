"""A sweep or experiment on disk: its job list, and one run directory for each job."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rollscope import InputError
from rollscope.atomic_write import write_atomically
from rollscope.secrets import redact_text
from rollscope_core.trust import compute_signature, verify_signature
from store import RunInfo, catalog
from store.read import liveness
from workbench.jobs import launch, slurm
from workbench.jobs.secret_settings import redact_setting
from workbench.server.workspace import is_sample

FORMAT_VERSION = 1
JOB_SET_FILE = "batch.json"
CANCELLED_FILE = "cancelled"
LOCK_FILE = "queue.lock"
LOG_FILE = "queue.log"
MAX_JOBS = 2000
State = Literal["waiting", "running", "done", "failed", "stopped", "interrupted"]
"""The queue resumes an `interrupted` job, and leaves alone one that its user `stopped`."""
TERMINAL_STATES: tuple[State, ...] = ("done", "failed", "stopped")
_FAILURE_STOP_REASONS = ("diverged", "guard", "reward", "empty_batches")


class VersionedDocument(BaseModel):
    """A versioned JSON file."""

    model_config = ConfigDict(ser_json_inf_nan="strings")
    format_version: int = Field(default=FORMAT_VERSION, le=FORMAT_VERSION)

    @classmethod
    def load_json(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            raise InputError(
                f"Cannot read {path}: {error.strerror}. Check the directory."
            ) from error
        except ValidationError as error:
            raise InputError(
                f"{path} is damaged, or from a newer release. Restore it, or upgrade Rollscope."
            ) from error

    def save_json(self, path: Path) -> None:
        with write_atomically(path) as temporary:
            temporary.write_text(self.model_dump_json(indent=1))


class Job(BaseModel):
    name: str = Field(pattern=r"^\w[\w.+=,-]*$")
    arguments: list[str]
    """The trainer's arguments, without `--out`. Secret values are redacted in the file."""


class Resources(BaseModel):
    concurrency: int = Field(default=1, ge=1)
    gpus: list[str] = []
    """Each slot's CUDA_VISIBLE_DEVICES. A slot has one job at a time."""
    slurm: dict[str, str] | None = None
    """Options of sbatch. None runs jobs on this machine."""


class JobSet(VersionedDocument):
    jobs: list[Job]
    resources: Resources
    directory: str
    """The jobs' working directory, against which relative paths resolve."""
    code: list[str] = []
    """The code that the user confirmed when creating the jobs."""
    signature: str | None = None

    @property
    def is_recorded(self) -> bool:
        """Whether its jobs are forks of another trainer's run."""
        return any(launch.RECORDED_FLAG in job.arguments for job in self.jobs)

    def copy_with_signature(self) -> Self:
        return self.model_copy(update={"signature": compute_signature(self._build_payload())})

    def is_signed_by_user(self) -> bool:
        """Return whether this user signed the current contents."""
        return verify_signature(self._build_payload(), self.signature)

    def _build_payload(self) -> str:
        return self.model_dump_json(exclude={"signature"})


def create_job_set(
    path: Path,
    jobs: list[Job],
    resources: Resources,
    *extra_documents: tuple[str, VersionedDocument],
    code: Sequence[str] = (),
) -> None:
    """Write the signed job list and `extra_documents` (name, document) to new directory `path`."""
    check_size(len(jobs))
    if is_sample(path) or (path.exists() and (not path.is_dir() or any(path.iterdir()))):
        raise InputError(
            f"{path} is already in use. Choose a new directory, or resume it with rollscope queue."
        )
    if resources.slurm is not None:
        slurm.require_slurm()
        if any(redact_text(option) != option for option in map("=".join, resources.slurm.items())):
            raise InputError("A Slurm option holds a secret. Export it instead: jobs inherit it.")
    path.mkdir(parents=True, exist_ok=True)
    for name, document in extra_documents:
        document.save_json(path / name)
    redacted_jobs = _redact_jobs(jobs)
    manifest = JobSet(
        jobs=redacted_jobs, resources=resources, directory=str(Path.cwd()), code=list(code)
    )
    manifest.copy_with_signature().save_json(path / JOB_SET_FILE)


def check_size(job_count: int) -> None:
    if job_count > MAX_JOBS:
        raise InputError(
            f"{job_count:,} runs exceed the limit of {MAX_JOBS:,}. Split them into several sweeps."
        )


def read_job_set(path: Path) -> JobSet:
    if not (path / JOB_SET_FILE).is_file():
        raise InputError(
            f"{path} is not a sweep or experiment. Pass the directory that contains {JOB_SET_FILE}."
        )
    manifest = JobSet.load_json(path / JOB_SET_FILE)
    if (jobs := _redact_jobs(manifest.jobs)) == manifest.jobs:
        return manifest
    # An earlier release stored secrets in the file. Redact them; the user supplies them again.
    redacted = manifest.model_copy(update={"jobs": jobs})
    redacted = redacted.copy_with_signature() if manifest.is_signed_by_user() else redacted
    with contextlib.suppress(OSError):
        redacted.save_json(path / JOB_SET_FILE)
    return redacted


def _redact_jobs(jobs: Sequence[Job]) -> list[Job]:
    redacted = {a: redact_setting(a) for a in {a for job in jobs for a in job.arguments}}
    return [Job(name=job.name, arguments=[redacted[a] for a in job.arguments]) for job in jobs]


def find_job_sets(directories: Iterable[Path]) -> Iterator[Path]:
    """Return the sweep and experiment directories under `directories`, newest first."""
    patterns = (JOB_SET_FILE, f"*/{JOB_SET_FILE}", f"*/*/{JOB_SET_FILE}")
    job_set_files = {
        job_set_file
        for directory in directories
        for pattern in patterns
        for job_set_file in directory.glob(pattern)
    }
    return (
        job_set_file.parent
        for job_set_file in sorted(job_set_files, key=lambda p: p.stat().st_mtime, reverse=True)
    )


def has_live_queue(path: Path) -> bool:
    """Return whether a queue process holds the lock of `path`."""
    try:
        with FileLock(path / LOCK_FILE, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:
        return False


def get_job_state(
    run: Path,
    describe: Callable[[Path], catalog.CatalogEntry] = lambda run: catalog.read_entry("", run),
) -> tuple[State, str | None]:
    """Return a job's state, with the reason if it failed or stopped."""
    if not run.exists():
        return "waiting", None
    if launch.is_alive(run) or liveness.read_live_heartbeat(run) or slurm.is_queued(run):
        return "running", None
    entry = describe(run)
    info = entry.info
    if entry.error:
        return "failed", entry.error
    if info and info.status == "finished":
        return "done", None
    if info and info.status == "failed":
        return "failed", info.ending
    if error := launch.read_launch_error(run):
        return "failed", error
    if info and has_training_failed(info):
        return "failed", info.ending
    stop_reason = info.ending if info and info.status == "stopped" else None
    stopped_by_user = launch.was_cancelled(run) or (info and info.stop_reason == "request")
    # The queue marks the jobs that it stops itself.
    return "stopped" if stopped_by_user and not (
        run / CANCELLED_FILE
    ).exists() else "interrupted", stop_reason


def has_training_failed(info: RunInfo) -> bool:
    """Whether training itself failed, as opposed to being interrupted from outside."""
    return info.stop_reason in _FAILURE_STOP_REASONS
