"""Import of user code from a directory whose module names may conflict with Rollscope's."""

import builtins
import importlib
import importlib.util
import sys
import zlib
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from rollscope import InputError

ROLLSCOPE_PACKAGES = ("store", "trainer", "diagnosis", "workbench", "pages")
ROLLSCOPE_ROOT = Path(__file__).resolve().parents[2]


def load_object(
    spec: str,
    key: str,
    directory: Path,
    loaded: dict[Path, ModuleType] | None = None,
    prefixes: dict[str, str] | None = None,
) -> Any:
    """Import `module:name` or `file.py:name`, looking in `directory` as well.

    A file that is in `loaded` does not run again, so that its functions share their globals.
    `prefixes` come from `alias_modules`, and by default cover the names that clash with
    Rollscope's.
    """
    module_name, _, attribute = spec.rpartition(":")
    if not module_name or not attribute:
        raise InputError(f"{key}={spec} must look like module:name or file.py:name.")
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    try:
        if prefixes is None:
            prefixes = alias_modules((directory,), find_clashing_modules(directory))
        prefix = prefixes.get(module_name.partition(".")[0], "")
        if not module_name.endswith(".py"):
            return getattr(importlib.import_module(prefix + module_name), attribute)
        path = directory / Path(module_name).expanduser()
        loaded = {} if loaded is None else loaded
        if path not in loaded:
            module_spec = importlib.util.spec_from_file_location(
                f"rollscope_user_{path.stem}", path
            )
            assert module_spec and module_spec.loader
            loaded[path] = sys.modules[module_spec.name] = importlib.util.module_from_spec(
                module_spec
            )
            module_spec.loader.exec_module(loaded[path])
        return getattr(loaded[path], attribute)
    except Exception as error:  # Importing runs the user's code, which can raise anything.
        raise InputError(
            f"Cannot load {key}={spec}: {type(error).__name__}: {error}. Fix the module, or "
            f"check that it is in {directory} or on PYTHONPATH."
        ) from error


def find_clashing_modules(directory: Path) -> frozenset[str]:
    """Return Rollscope's package names that are also module names in `directory`."""
    return frozenset(
        name
        for name in (ROLLSCOPE_PACKAGES if directory.resolve() != ROLLSCOPE_ROOT else ())
        if (directory / f"{name}.py").is_file() or any((directory / name).glob("*.py"))
    )


@cache
def alias_modules(roots: tuple[Path, ...], names: frozenset[str]) -> dict[str, str]:
    """Make an import of one of `names`, in a file under `roots`, find the module in `roots`.

    Another module may hold the name in `sys.modules`, where a finder is never asked. So this one
    is imported inside a package of another name. Returns that prefix for each of `names`.
    """
    if not names:
        return {}
    package, original_import = f"rollscope_user_{zlib.crc32(bytes(roots[0]))}", builtins.__import__
    prefixes = dict.fromkeys(names, f"{package}.")
    sys.modules[package] = ModuleType(package)
    sys.modules[package].__path__ = list(map(str, roots))

    def redirect_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top_level_name = name.partition(".")[0]
        if level or top_level_name not in prefixes or not is_user_module(globals or {}):
            return original_import(name, globals, locals, fromlist, level)
        module = original_import(f"{package}.{name}", globals, locals, fromlist, 0)
        return module if fromlist else sys.modules[f"{package}.{top_level_name}"]

    def is_user_module(importer: dict[str, Any]) -> bool:
        """Return whether `importer` is user code. A virtual environment may be under `roots`."""
        file = Path(importer.get("__file__") or "/")
        top_level_name = str(importer.get("__name__")).split(".")[0]
        is_rollscope_module = top_level_name in (
            *ROLLSCOPE_PACKAGES,
            "rollscope",
            "__main__",
            "__mp_main__",
        )
        return (
            any(map(file.is_relative_to, roots))
            and not is_rollscope_module
            and "site-packages" not in file.parts
        )

    builtins.__import__ = redirect_import
    return prefixes
