"""Loading the code that a config names: from its source, or for a fork from its snapshots."""

import contextlib
import importlib.util
import json
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from rollscope_core.code_snapshot import (
    Checkout,
    CodeSnapshot,
    check_out,
    create_snapshot,
    load_snapshot,
)
from store import Run
from trainer.config import RunConfig, get_last_launch
from trainer.tasks.user_code import (
    ROLLSCOPE_PACKAGES,
    ROLLSCOPE_ROOT,
    alias_modules,
    find_clashing_modules,
    load_object,
)


class CodeLoader:
    """Imports each setting's code from `directory`, as it is now."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.warnings: list[str] = []
        self._loaded_files: dict[Path, ModuleType] = {}

    def load_setting(self, spec: str, key: str) -> Any:
        """Return the object `spec`, which is the value of the setting `key`."""
        return load_object(spec, key, self.directory, self._loaded_files)


class SnapshotLoader(CodeLoader):
    """Imports each setting's code from a checkout of its snapshot.

    A fork can combine recorded code with an edit of the same module: a new reward, with the old
    environment. Modules of a later checkout that conflict with the first are then imported inside
    a package of another name. Otherwise the settings share their modules.
    """

    def __init__(self, checkouts: Mapping[str, Checkout]) -> None:
        self._checkouts, self._primary = checkouts, next(iter(checkouts.values()))
        super().__init__(self._primary.directory)
        self.warnings = list(dict.fromkeys(w for c in checkouts.values() for w in c.warnings))

    def load_setting(self, spec: str, key: str) -> Any:
        checkout = self._checkouts[key]
        is_conflicting = _have_conflict(self._primary.snapshot, checkout.snapshot)
        module_name, _, attribute = spec.rpartition(":")
        if module_name.endswith(".py"):
            source = (_get_directory(checkout.snapshot) / Path(module_name).expanduser()).resolve()
            if not is_conflicting and source in _get_hashes(self._primary.snapshot):
                checkout = self._primary
            spec = f"{checkout.map_paths(str(source))}:{attribute}"
        names = find_clashing_modules(_get_directory(checkout.snapshot))
        if is_conflicting:
            names |= _list_top_level_modules(checkout.snapshot)
        roots = tuple(checkout.base / root for root in checkout.snapshot.manifest.roots)
        prefixes = alias_modules(roots, names)
        return load_object(spec, key, checkout.directory, self._loaded_files, prefixes)


def snapshot_setting(config: RunConfig, key: str, directory: Path) -> CodeSnapshot:
    """Snapshot the code that the setting `key` names, which is looked for in `directory`."""
    modules = [spec.rpartition(":")[0] for spec in config.code_settings[key]]
    references = [str(Path(name).expanduser()) if name[:1] == "~" else name for name in modules]
    for name, dataset_config in config.dataset_configs.items():
        if key == config.get_dataset_key(name, "task.name"):
            references.append(json.dumps(dataset_config.task.options))
    import_paths = [Path(entry).resolve() for entry in sys.path]
    import_paths = [path for path in import_paths if path != ROLLSCOPE_ROOT]
    import_paths += filter(None, map(_find_import_root, modules))
    libraries = [Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()]
    import_paths = [path for path in import_paths if not any(map(path.is_relative_to, libraries))]
    excluded_paths = [ROLLSCOPE_ROOT / name for name in (*ROLLSCOPE_PACKAGES, "rollscope")]
    return create_snapshot(directory, references, import_paths, excluded_paths)


@contextlib.contextmanager
def open_snapshots(
    snapshots: Mapping[str, CodeSnapshot], working_directory: Path
) -> Iterator[CodeLoader]:
    """Check out each setting's snapshot, and make the first one's the current directory."""
    if not snapshots:
        yield CodeLoader(Path.cwd())
        return
    with contextlib.ExitStack() as stack:
        checkouts: dict[str, Checkout] = {}
        for snapshot in snapshots.values():
            if snapshot.id not in checkouts:
                suffix = f"-{len(checkouts) + 1}" if checkouts else ""
                destination = Path(f"{working_directory}{suffix}")
                checkouts[snapshot.id] = stack.enter_context(check_out(snapshot, destination))
                checkouts[snapshot.id].rewrite_files(checkouts[snapshot.id].map_paths)
        primary, *others = checkouts.values()
        for entry in (entry for checkout in others for entry in checkout.directory.iterdir()):
            with contextlib.suppress(FileExistsError):  # Their code may open a relative path.
                (link := primary.directory / entry.name).symlink_to(entry)
                stack.callback(link.unlink, missing_ok=True)
        stack.callback(setattr, sys, "path", sys.path)
        sys.path = _build_import_path(list(checkouts.values()))
        stack.enter_context(contextlib.chdir(primary.directory))
        yield SnapshotLoader({key: checkouts[snapshot.id] for key, snapshot in snapshots.items()})


def _build_import_path(checkouts: list[Checkout]) -> list[str]:
    """Return `sys.path` with the copy of each root before the root itself, or else at the end."""
    entries = [str(Path(entry).resolve()) for entry in sys.path]
    roots = [
        (str(Path(checkout.snapshot.manifest.base, root)), str(checkout.base / root))
        for checkout in checkouts
        for root in checkout.snapshot.manifest.roots
    ]
    sources = {source for source, _ in roots}
    index = next((i for i, entry in enumerate(entries) if entry in sources), len(entries))
    return [*entries[:index], *(copy for _, copy in roots), *entries[index:]]


def _find_import_root(module_name: str) -> Path | None:
    """Return the directory that holds a module's top-level package, without importing it."""
    top_level_name = module_name.partition(".")[0]
    if module_name.endswith(".py") or top_level_name in ROLLSCOPE_PACKAGES:
        return None
    try:
        spec = importlib.util.find_spec(top_level_name)
    except (ImportError, ValueError):
        return None
    locations = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    return Path(locations[0]).resolve().parent if locations and locations[0] else None


def _get_directory(snapshot: CodeSnapshot) -> Path:
    return Path(snapshot.manifest.base, snapshot.manifest.working_directory)


def _get_hashes(snapshot: CodeSnapshot) -> dict[Path, str]:
    base, files = snapshot.manifest.base, snapshot.manifest.files
    return {Path(base, name): file.sha256 for name, file in files.items()}


def _list_top_level_modules(snapshot: CodeSnapshot) -> frozenset[str]:
    return frozenset(
        Path(name).relative_to(root).parts[0].removesuffix(".py")
        for name in snapshot.manifest.files
        for root in snapshot.manifest.roots
        if name.endswith(".py") and Path(name).is_relative_to(root)
    )


def _have_conflict(primary: CodeSnapshot, other: CodeSnapshot) -> bool:
    """Whether importing from `primary` first could give `other` a different file than its own."""
    shared_modules = _list_top_level_modules(primary) & _list_top_level_modules(other)
    return bool(shared_modules) and not _get_hashes(other).items() <= _get_hashes(primary).items()


@contextlib.contextmanager
def open_recorded_loss(run: Run) -> Iterator[CodeLoader]:
    """Open the custom loss with which `run` was trained, in order to replay its updates."""
    if snapshots := load_recorded_snapshots(run, ["loss.function"]):
        with (
            tempfile.TemporaryDirectory() as directory,
            open_snapshots(snapshots, Path(directory, "code")) as code,
        ):
            yield code
    else:
        directory = Path(get_last_launch(run).get("code_directory") or "")
        yield CodeLoader(directory if directory.is_dir() else Path.cwd())


def load_recorded_snapshots(run: Run, keys: Iterable[str]) -> dict[str, CodeSnapshot]:
    """Return the snapshot of each of the settings `keys` that has one in the run's last launch."""
    ids = get_last_launch(run).get("code_snapshots") or {}
    return {key: load_snapshot(run.path, ids[key]) for key in keys if key in ids}
