"""Choosing the files of a code snapshot.

A file is stored if the command, or a file that is already stored, mentions its name. This covers
imports, shell scripts, prompt templates and Hydra's config groups without parsing any of them, and
keeps unrelated files of the same directory out of a run, which may be shared.
"""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from rollscope import run_directory
from rollscope_core.code_snapshot.redaction import CODE_SUFFIXES, is_credential_file, redact_source
from rollscope_core.code_snapshot.snapshot import CodeSnapshot, SnapshotManifest, StoredFile

_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".cfg", ".ini", ".jinja", ".j2")
_MAX_FILE_BYTES = 2**20
_MAX_CONFIG_BYTES = 2**16
"""A larger JSON file holds data, whose words are no references."""
_MAX_SNAPSHOT_BYTES = 2**25
_MAX_DIRECTORY_ENTRIES = 5000
"""A directory with more entries holds data, and is not searched."""
_NAME = re.compile(r"[\w.-]+")
_PARENT_PATH = re.compile(r"(?<![\w./])(?:\.\./)+[\w-][\w.-]*")
_ANCESTOR_EXPRESSION = re.compile(r"parent\.parent|parents\[|dirname\([\w.]*dirname|['\"]\.\.['\"]")
_MODULE_DISCOVERY = re.compile(r"iter_modules|walk_packages|import_module|__import__|\*\.py")


def create_snapshot(
    working_directory: Path,
    references: Iterable[str],
    import_paths: Iterable[Path] = (),
    excluded: Collection[Path] = (),
) -> CodeSnapshot:
    """Read the files that `references` lead to, directly or through each other.

    `references` are the words of a command, or the names of modules. Besides `working_directory`,
    the search covers `import_paths` and the directory of each script or config that a reference
    names by its path. It skips `excluded`, virtual environments and runs.
    """
    search = _FileSearch(working_directory.resolve(), excluded)
    for path in import_paths:
        search.add_root((working_directory / path).resolve())
    for reference in references:
        search.add_references(reference)
        path = Path(os.path.abspath(working_directory / reference.rpartition("=")[2]))  # noqa: PTH100
        if path.suffix in (*CODE_SUFFIXES, *_CONFIG_SUFFIXES) and os.path.isfile(path):  # noqa: PTH113
            search.add_root(path.parent.resolve())
    return search.build_snapshot()


def is_run_directory(path: Path) -> bool:
    return run_directory.is_run(path) or os.path.isdir(path / run_directory.HOOK)  # noqa: PTH112


def list_directory(directory: Path) -> list[Path]:
    """Return the entries of `directory` in order, or none if it cannot be read."""
    try:
        return sorted(directory.iterdir())
    except OSError:
        return []


class _FileSearch:
    def __init__(self, working_directory: Path, excluded: Collection[Path]) -> None:
        self._working_directory, self._excluded = working_directory, excluded
        self._created_ns = time.time_ns()
        self._names = {"__init__", "__main__", "src"}
        self._roots: list[Path] = []
        self._directories: dict[Path, Path] = {}
        """The searched directories by their real path, so that a symbolic link cannot loop."""
        self._discovery_directories: set[Path] = set()
        """Directories whose code finds modules at run time, so all modules below are stored."""
        self._candidates: set[Path] = set()
        self._files: dict[Path, tuple[bytes, list[int]]] = {}
        self._stored_bytes = 0
        self._inputs: set[Path] = set()
        self.add_root(working_directory)

    def add_root(self, directory: Path) -> None:
        package_directories = {"site-packages", "dist-packages"} & set(directory.parts)
        if directory not in self._roots and os.path.isdir(directory) and not package_directories:  # noqa: PTH112
            self._roots.append(directory)
            self._add_directory(directory)

    def add_references(self, text: str, directory: Path | None = None) -> None:
        """Register the names in `text`, which is the content of a file in `directory`."""
        for name in (names := set(_NAME.findall(text))):
            self._names.update((name, *name.split(".")))
        for origin in {self._working_directory, directory or self._working_directory}:
            for path in _PARENT_PATH.findall(text):
                self._candidates.add(Path(os.path.normpath(origin / path)))
            if _ANCESTOR_EXPRESSION.search(text) and len(origin.parents) > 1:
                parent_entries = list_directory(origin.parent)
                self._candidates.update(path for path in parent_entries if path.name in names)
        if directory and _MODULE_DISCOVERY.search(text):
            self._discovery_directories.add(directory)

    def build_snapshot(self) -> CodeSnapshot:
        visited: set[Path] = set()
        while paths := sorted(filter(self._is_referenced, self._candidates - visited)):
            visited.update(paths)
            for path in paths:
                with contextlib.suppress(OSError):
                    self._visit_path(path)
        directories = [*self._roots, *self._directories.values()]
        inputs = dict(self._stat_inputs())
        parents = (path.parent for path in (*self._files, *inputs))
        base = Path(os.path.commonpath([*directories, *parents]))

        def make_relative(path: Path) -> str:
            return path.relative_to(base).as_posix()

        manifest = SnapshotManifest(
            created_ns=self._created_ns,
            base=str(base),
            working_directory=make_relative(self._working_directory),
            roots=list(map(make_relative, self._roots)),
            directories=sorted(set(map(make_relative, directories))),
            files={
                make_relative(path): StoredFile(
                    sha256=hashlib.sha256(content).hexdigest(),
                    executable=os.access(path, os.X_OK),
                    redacted_lines=redacted_lines,
                )
                for path, (content, redacted_lines) in sorted(self._files.items())
            },
            inputs={make_relative(path): status for path, status in inputs.items()},
        )
        contents = {make_relative(path): content for path, (content, _) in self._files.items()}
        return CodeSnapshot(manifest, contents)

    def _is_referenced(self, path: Path) -> bool:
        if path.suffix == ".py" and not self._discovery_directories.isdisjoint(path.parents):
            return True
        is_named_by_stem = path.suffix in (*CODE_SUFFIXES, *_CONFIG_SUFFIXES)
        return path.name in self._names or (is_named_by_stem and path.stem in self._names)

    def _visit_path(self, path: Path) -> None:
        if path.is_dir():
            is_library = path in self._excluded or (path / "pyvenv.cfg").exists()
            if not (is_library or path.name.startswith(".") or is_run_directory(path)):
                self._add_directory(path)
            return
        if not path.is_file():
            return
        self._inputs.add(path)
        is_source = path.suffix in (*CODE_SUFFIXES, *_CONFIG_SUFFIXES)
        available_bytes = min(_MAX_FILE_BYTES, _MAX_SNAPSHOT_BYTES - self._stored_bytes)
        if is_credential_file(path) or path.stat().st_size > available_bytes:
            return
        if b"\0" not in (content := path.read_bytes()):
            self._files[path] = redact_source(content, path.name)
            self._stored_bytes += len(content)
            if is_source and (path.suffix != ".json" or len(content) <= _MAX_CONFIG_BYTES):
                self.add_references(content.decode(errors="replace"), path.parent)

    def _add_directory(self, directory: Path) -> None:
        entries = list_directory(directory)
        is_data = len(entries) > _MAX_DIRECTORY_ENTRIES and directory not in self._roots
        if is_data or directory.resolve() in self._directories:
            return
        self._directories[directory.resolve()] = directory
        self._candidates.update(entries)
        if directory not in self._roots:  # Code may read all files of a directory that it names.
            self._inputs.update(path for path in entries if path.suffix not in CODE_SUFFIXES)

    def _stat_inputs(self) -> Iterator[tuple[Path, tuple[int, int]]]:
        for path in sorted(self._inputs - self._files.keys()):
            with contextlib.suppress(OSError):
                if path.is_file():
                    status = path.stat()
                    yield path, (status.st_size, status.st_mtime_ns)
