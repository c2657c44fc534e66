"""A recorded run's command, with its signature and environment."""

import contextlib
import hashlib
import json
import os
import re
import shlex
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import BaseModel, Field, ValidationError

from rollscope import InputError
from rollscope.secrets import REDACTED, redact_command, redact_tree
from rollscope_core.trust import compute_signature, verify_signature
from store import Run
from trainer.config import get_last_launch
from workbench.render.formats import format_count

_SESSION_VARIABLE_PATTERN = re.compile(
    r"(SLURM|SSH|TMUX|XDG|DBUS|ROLLSCOPE|PMI|PMIX|OMPI)(_.*)?|(OLD)?PWD|TERM|SHLVL|_|DISPLAY|TMPDIR"
    r"|MASTER_(ADDR|PORT)|(LOCAL_|NODE_)?RANK|WORLD_SIZE"
)
"""Variables of a login session or allocation, which a fork does not inherit from the recording."""
_RESOURCE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
"""Variables whose current value takes precedence over the recorded one."""
_MAX_SCRIPT_BYTES = 2**20


class RecordedCommand(BaseModel):
    command: list[str]
    directory: str
    program: str
    """The absolute path of the executable."""
    scripts: dict[str, str] = {}
    """A hash of each small file that the command names."""
    environment_id: str = Field(default_factory=lambda: uuid.uuid4().hex, pattern=r"^\w+$")
    overrides: dict[str, Any] = {}
    """The overrides of this fork and its ancestors."""
    forked_from: str | None = None
    """The checkpoint at which a fork began."""
    until: int | None = None
    code_snapshot: str | None = None
    """The id of the user's code under the run's `code` directory."""
    code_signature: str | None = None
    slice_by: str | None = None
    """The dataset column that holds the slice. It is not signed, as it selects no code."""

    def __str__(self) -> str:
        return shlex.join(self.command)

    def describe_execution(self) -> str:
        """Describe everything that determines what the command does, for the trust prompt."""
        changes = f" with {json.dumps(self.overrides)}" if self.overrides else ""
        line = shlex.join([self.program, *self.command[1:]])
        return f"`{line}`{changes} in {self.directory}, which loads the run's checkpoints"

    def to_signed_metadata(self, run: Path) -> dict[str, Any]:
        """Return the signed launch metadata that the directory `run` stores."""
        return self.model_dump() | {"code_signature": compute_signature(self._build_payload(run))}

    def is_signed_by_user(self, run: Path) -> bool:
        return verify_signature(self._build_payload(run), self.code_signature)

    def is_same_invocation(self, other: "RecordedCommand") -> bool:
        return (self.command, self.directory) == (other.command, other.directory)

    def list_changed_scripts(self) -> list[str]:
        current_hashes = _hash_scripts(self.command, Path(self.directory))
        return [name for name, digest in self.scripts.items() if current_hashes.get(name) != digest]

    def load_environment(self) -> dict[str, str]:
        """Return the current environment, overlaid with the recorded one if this user has it."""
        try:
            recorded_environment = json.loads(self._get_environment_path().read_bytes())
        except (OSError, ValueError):
            recorded_environment = {
                "PATH": f"{Path(self.program).parent}{os.pathsep}{os.environ['PATH']}"
            }
        return {**os.environ, **recorded_environment} | {
            n: os.environ[n] for n in _RESOURCE_VARIABLES if n in os.environ
        }

    def save_environment(self) -> None:
        """Save the environment outside the run, which may be shared. Secrets are omitted."""
        variables = {
            name: value
            for name, value in os.environ.items()
            if not _SESSION_VARIABLE_PATTERN.fullmatch(name) and redact_tree(value, name) == value
        }
        with contextlib.suppress(OSError):
            file = self._get_environment_path()
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.write_text(json.dumps(variables))

    def _get_environment_path(self) -> Path:
        environments_directory = platformdirs.user_state_path("rollscope") / "environments"
        return environments_directory / f"{self.environment_id}.json"

    def _build_payload(self, run: Path) -> str:
        """Return the signed text.

        It includes the path `run`, so that a copy with other checkpoints does not verify.
        """
        unsigned_fields = {"code_signature", "slice_by"}
        if not self.code_snapshot:
            unsigned_fields.add("code_snapshot")
        signed_fields = redact_tree(self.model_dump(exclude=unsigned_fields))
        return json.dumps([signed_fields, str(run.resolve())], sort_keys=True)


def create_command(argv: Sequence[str]) -> RecordedCommand:
    if not (program := shutil.which(argv[0])):
        advice = (
            "Set environment variables before rollscope." if "=" in argv[0] else "Check its name."
        )
        raise InputError(f"There is no program '{argv[0]}' to run. {advice}")
    working_directory = Path.cwd()
    return RecordedCommand(
        command=redact_command(argv),
        directory=str(working_directory),
        program=str(Path(program).absolute()),
        scripts=_hash_scripts(argv, working_directory),
    )


def get_hooked_command(run: Run) -> RecordedCommand | None:
    """Return the run's command, or None unless a `rollscope record` hook wrote its last attempt."""
    try:
        return RecordedCommand.model_validate(get_last_launch(run))
    except ValidationError:
        return None


def get_recorded_command(run: Run) -> RecordedCommand | None:
    """Like `get_hooked_command`, but also for a run of which only the console was recorded."""
    rows = run.rows("SELECT details FROM events WHERE kind = 'command' ORDER BY time DESC LIMIT 1")
    with contextlib.suppress(ValidationError):
        return get_hooked_command(run) or (
            RecordedCommand.model_validate_json(rows[0]["details"]) if rows else None
        )
    return None


def require_command(run: Run, action: str) -> RecordedCommand:
    if not (command := get_hooked_command(run)):
        raise InputError(
            f"{run.path} holds no command of its trainer ({run.info().source}), which {action} "
            "needs. Train it under: rollscope record --out RUN -- COMMAND"
        )
    return command


def require_runnable(command: RecordedCommand) -> None:
    if any(REDACTED in argument for argument in command.command):
        raise InputError(
            f"The run's command held a secret, which was not stored: {command}. Have "
            "the script read it from an environment variable, and record it again."
        )
    for path in (command.directory, command.program):
        if not Path(path).exists():
            raise InputError(
                f"The run's command needs {path}. Run this on the machine where it was recorded."
            )


def summarize_recording(run_directory: Path) -> str:
    """Return the message that follows a recording: its size, its status and the next command."""
    run = Run(run_directory)
    (counts,) = run.rows(
        "SELECT (SELECT count(*) FROM steps) AS steps, (SELECT count(*) FROM rollouts) AS rollouts"
    )
    info = run.info()
    size = (
        f"{format_count(counts['steps'], 'step')} and {format_count(counts['rollouts'], 'rollout')}"
    )
    caveat = "" if get_hooked_command(run) else ", from its console alone"
    return (
        f"Recorded {size} of {info.source}{caveat}. The run is {info.status}. "
        f"Next: rollscope diagnose {run_directory}"
    )


def _hash_scripts(argv: Sequence[str], directory: Path) -> dict[str, str]:
    hashes = {}
    for argument in argv:
        with contextlib.suppress(OSError, ValueError):
            path = directory / argument
            if path.suffix in (".py", ".sh", ".yaml") and path.stat().st_size < _MAX_SCRIPT_BYTES:
                hashes[argument] = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return hashes
