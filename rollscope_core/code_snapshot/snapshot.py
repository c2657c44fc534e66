"""A code snapshot and its format in a run directory."""

import hashlib
import os
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ValidationError

from rollscope import InputError
from rollscope.secrets import find_file_secrets, register_secrets
from rollscope_core.code_snapshot.redaction import is_credential_file, redact_source

_CODE_DIRECTORY = "code"
_MANIFEST = "manifest.json"
_FILES = "files"
_MAX_SCAN_BYTES = 2**20


def _require_relative_path(path: str) -> str:
    if Path(path).is_absolute() or ".." in Path(path).parts:
        raise ValueError(f"{path!r} is outside the snapshot")
    return path


type RelativePath = Annotated[str, AfterValidator(_require_relative_path)]


class StoredFile(BaseModel):
    sha256: str
    """Of the redacted content."""
    executable: bool
    redacted_lines: list[int]
    """Zero-based indices of the lines from which a secret was removed."""


class SnapshotManifest(BaseModel):
    format_version: Literal[1] = 1
    created_ns: int
    base: str
    """The absolute directory to which all other paths are relative."""
    working_directory: RelativePath
    roots: list[RelativePath]
    """The working directory, and the other directories that code is loaded from."""
    directories: list[RelativePath]
    """The directories that were searched for referenced files."""
    files: dict[RelativePath, StoredFile]
    inputs: dict[RelativePath, tuple[int, int]]
    """Size and mtime in ns of each file that is not stored but that the code may read."""


@dataclass(frozen=True)
class CodeSnapshot:
    manifest: SnapshotManifest
    contents: dict[str, bytes]
    """The redacted content of each stored file, by its key in `manifest.files`."""

    @cached_property
    def id(self) -> str:
        """A hash of the stored files and their location, which ignores timestamps."""
        content = self.manifest.model_dump_json(include={"base", "working_directory", "files"})
        return hashlib.sha256(content.encode()).hexdigest()[:32]

    def save_to_run(self, run_directory: Path) -> None:
        """Write the snapshot atomically, unless `run_directory` already holds it."""
        destination = run_directory / _CODE_DIRECTORY / self.id
        if destination.exists():
            return
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=destination.parent) as temporary_directory:
            staging_directory = Path(temporary_directory, self.id)
            staging_directory.mkdir()
            for name, content in self.contents.items():
                (staging_directory / _FILES / name).parent.mkdir(parents=True, exist_ok=True)
                (staging_directory / _FILES / name).write_bytes(content)
            (staging_directory / _MANIFEST).write_text(
                self.manifest.model_dump_json(indent=1), "utf-8"
            )
            staging_directory.rename(destination)

    def list_modified_files(self) -> list[str]:
        """Return the stored files whose original has since been edited or removed."""
        return [
            name
            for name, content in self.contents.items()
            if redact_source(self.read_original(name), name)[0] != content
        ]

    def register_secrets(self) -> None:
        """Redact the secrets of the original files from now on, since the code may print them."""
        names = [name for name, file in self.manifest.files.items() if file.redacted_lines]
        names += [name for name in self.manifest.inputs if is_credential_file(Path(name))]
        names.append(f"{self.manifest.working_directory}/.env")  # `load_dotenv()` does not name it.
        for name in names:
            register_secrets(
                find_file_secrets(os.fsdecode(self.read_original(name)[:_MAX_SCAN_BYTES]))
            )

    def read_original(self, name: str) -> bytes:
        """Return the current content of the file `name`, or b"" if it cannot be read."""
        try:
            return Path(self.manifest.base, name).read_bytes()
        except OSError:
            return b""


def load_snapshot(run_directory: Path, snapshot_id: str) -> CodeSnapshot:
    """Read a snapshot, and raise InputError unless its content has the hash `snapshot_id`."""
    directory = run_directory / _CODE_DIRECTORY / snapshot_id
    advice = "Copy the run again with its code directory."
    try:
        manifest = SnapshotManifest.model_validate_json((directory / _MANIFEST).read_bytes())
        contents = {name: (directory / _FILES / name).read_bytes() for name in manifest.files}
    except (OSError, ValidationError) as error:
        raise InputError(f"Cannot read the code snapshot {directory}: {error}. {advice}") from error
    snapshot = CodeSnapshot(manifest, contents)
    if snapshot.id != snapshot_id or any(
        hashlib.sha256(contents[name]).hexdigest() != file.sha256
        for name, file in manifest.files.items()
    ):
        raise InputError(f"The code snapshot {directory} has been modified. {advice}")
    return snapshot
