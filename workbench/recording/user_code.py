"""Saving a recorded command's code, and running the command from that snapshot."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC
from pathlib import Path

from rollscope import InputError
from rollscope_core.code_snapshot import (
    Checkout,
    CodeSnapshot,
    check_out,
    create_snapshot,
    load_snapshot,
)
from store import Run
from workbench.recording.command import RecordedCommand

NO_SNAPSHOT_NOTE = "The run has no snapshot of its code, so this runs the current code."
_SNAPSHOT_ID = """
    SELECT launch->>'code_snapshot' AS id FROM attempts
    ORDER BY start_step <= ? DESC, attempt DESC LIMIT 1"""
_SHARED_VARIABLE = re.compile(
    r"(?:.*_)?(?:HOME|PREFIX|TMPDIR)|.*CACHE.*|PATH|VIRTUAL_ENV|(?:CONDA|LD|XDG|ROLLSCOPE)_.*"
)
"""Variables that name tools and caches, which a fork shares with its parent."""


@dataclass(frozen=True)
class Invocation:
    argv: Sequence[str]
    directory: str | None
    environment: Mapping[str, str]


def capture_code(
    argv: Sequence[str], directory: Path, environment: Mapping[str, str], run: Path
) -> CodeSnapshot:
    """Also registers the secrets that the code holds, since it may print them."""
    import_paths = map(Path, filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)))
    snapshot = create_snapshot(directory, argv, import_paths, excluded=[run.resolve()])
    snapshot.register_secrets()
    return snapshot


def capture_current_code(run: Run, invocation: Invocation) -> CodeSnapshot:
    """Capture the current code for a run that has already trained, without its output files."""
    directory = Path(invocation.directory or Path.cwd())
    snapshot = capture_code(invocation.argv, directory, invocation.environment, run.path)
    created_ns = int(run.info().created_at.replace(tzinfo=UTC).timestamp() * 1e9)
    with contextlib.suppress(InputError):
        if first_snapshot := load_recorded_code(run, 0):
            created_ns = first_snapshot.manifest.created_ns
    manifest = snapshot.manifest.model_copy(update={"created_ns": created_ns})
    return replace(snapshot, manifest=manifest)


def load_recorded_code(run: Run, step: int) -> CodeSnapshot | None:
    """Return the code of the attempt that trained on from `step`, if it was saved."""
    snapshot_id = run.rows(_SNAPSHOT_ID, [step])[0]["id"]
    return load_snapshot(run.path, snapshot_id) if snapshot_id else None


def get_invocation(command: RecordedCommand) -> Invocation:
    argv = [command.program, *command.command[1:]]
    return Invocation(argv, command.directory, command.load_environment())


@contextlib.contextmanager
def check_out_command(
    original: Invocation,
    snapshot: CodeSnapshot,
    destination: Path,
    replacements: Mapping[str, str],
) -> Iterator[tuple[Invocation, Checkout]]:
    """Yield `original` as it runs from a checkout of `snapshot` in `destination`.

    Absolute paths into the snapshot, in the arguments, the environment and the code, then lead to
    the checkout. `replacements` maps further absolute paths, and takes precedence.
    """
    snapshot.register_secrets()
    with check_out(snapshot, destination) as checkout:
        mapper = _PathMapper(checkout, replacements)
        checkout.rewrite_files(mapper.map_text)
        program, *arguments = original.argv
        if os.path.relpath(program, snapshot.manifest.base) in snapshot.contents:
            program = mapper.map_text(program)
        environment = {
            name: value if _SHARED_VARIABLE.fullmatch(name) else mapper.map_text(value)
            for name, value in original.environment.items()
        }
        directory = str(checkout.directory)
        argv = [program, *map(mapper.map_text, arguments)]
        yield Invocation(argv, directory, environment | {"PWD": directory}), checkout


def link_new_file(checkout: Checkout, setting: object) -> None:
    """Let a fork's `setting` name a file, by a relative path, that is newer than the snapshot."""
    manifest = checkout.snapshot.manifest
    with contextlib.suppress(OSError, ValueError):
        source = Path(manifest.base, manifest.working_directory, str(setting))
        link = (checkout.directory / str(setting)).resolve()
        if source.exists() and not link.exists() and link.is_relative_to(checkout.base):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(source)


class _PathMapper:
    def __init__(self, checkout: Checkout, replacements: Mapping[str, str]) -> None:
        self._checkout, self._replacements = checkout, replacements
        paths = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(rf"(?<![\w./-])({paths})((?:/[\w.+@-]+)*)(?![\w.-])")

    def map_text(self, text: str) -> str:
        segments, position = [], 0
        for match in self._pattern.finditer(text):
            segments += [
                self._checkout.map_paths(text[position : match.start()]),
                self._replace_path(match),
            ]
            position = match.end()
        return "".join(segments) + self._checkout.map_paths(text[position:])

    def _replace_path(self, match: re.Match[str]) -> str:
        """Map a matched path. Files that predate the run are inputs, and are not redirected."""
        with contextlib.suppress(OSError):
            created_ns = self._checkout.snapshot.manifest.created_ns
            if match[2] and Path(match[0]).stat().st_mtime_ns <= created_ns:
                return self._checkout.map_paths(match[0])
        return self._replacements[match[1]] + match[2]
