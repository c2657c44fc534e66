"""Python imports this at startup from a run's `hook` directory, which is on PYTHONPATH.

It imports only the standard library, so a process that loads no trainer is unaffected.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

ADAPTERS = {
    "trl.trainer.grpo_trainer": "rollscope.trl.hook:patch_module",
    "trl.trainer.rloo_trainer": "rollscope.trl.hook:patch_module",
    "trl.trainer.async_grpo_trainer": "rollscope.trl.hook:patch_module",
    "trl.trainer.async_grpo_config": "rollscope.trl.fork:attach_config",
    "trl.trainer.grpo_config": "rollscope.trl.fork:attach_config",
    "trl.trainer.rloo_config": "rollscope.trl.fork:attach_config",
    "trl.trainer.ppo_trainer": "rollscope.trl.classic_ppo:patch_module",
    "verl.trainer.constants_ppo": "rollscope.verl.launcher:patch_module",
    "verl.trainer.ppo.v1.trainer_base": "rollscope.verl.driver:patch_module",
    "verl.workers.engine.base": "rollscope.verl.worker:patch_module",
    "verl.workers.engine.fsdp.transformer_impl": "rollscope.verl.worker:attach_fsdp",
    "slime.observability.logging_utils": "rollscope.slime.hooks:attach_logging",
    "slime.observability.rollout_metrics": "rollscope.slime.hooks:attach_metrics",
    "slime.utils.logging_utils": "rollscope.slime.hooks:attach_logging",  # Up to v0.3.1.
    "slime.ray.rollout": "rollscope.slime.hooks:attach_metrics",  # Up to v0.3.1.
    "slime.utils.data": "rollscope.slime.hooks:attach_datasets",
    "slime.rollout.sglang_rollout": "rollscope.slime.hooks:attach_rollout",
    "ray.dashboard.modules.job.sdk": "rollscope.hooks.ray_jobs:patch_module",
}
"""Each function is called with the imported module and the `HookConfig`."""
LINE_BUFFERED = "line"
"""As the value of PYTHONUNBUFFERED: one write for each line, not for each argument of `print`."""
_HOOK_DIRECTORY = os.path.dirname(os.path.realpath(__file__))  # noqa: PTH120


class _AdapterFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in ADAPTERS and (spec := _find_spec_with_other_finders(name, path, target)):
            spec.loader = _AdapterLoader(spec.loader)
            return spec
        return None


class _CheckoutFinder:
    """In a fork, an editable install of the user's package must load from the checkout too."""

    def __init__(self, original: str, copy: str) -> None:
        self._original, self._copy = original.rstrip("/") + "/", f"{copy}/"

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if path is not None or not (spec := _find_spec_with_other_finders(name, path, target)):
            return None
        origin = spec.origin or ""
        if origin.endswith(".py") and origin.startswith(self._original):
            copy_path = self._copy + origin.removeprefix(self._original)
            if os.path.isfile(copy_path) and os.path.realpath(copy_path) == copy_path:  # noqa: PTH113
                return importlib.util.spec_from_file_location(name, copy_path)
        return spec


_HOOK_FINDERS = (_AdapterFinder, _CheckoutFinder)


def _find_spec_with_other_finders(name: str, path: Any, target: Any) -> Any:
    others = (other for other in sys.meta_path if not isinstance(other, _HOOK_FINDERS))
    specs = (o.find_spec(name, path, target) for o in others if hasattr(o, "find_spec"))
    return next(filter(None, specs), None)


class _AdapterLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        try:
            from rollscope.hooks.hook_config import HookConfig

            adapter, function = ADAPTERS[module.__name__].split(":")
            getattr(importlib.import_module(adapter), function)(
                module, HookConfig.load_from(_HOOK_DIRECTORY)
            )
        except Exception as error:
            # A fork that continued without its hooks would overwrite its parent's files.
            if os.path.exists(f"{_HOOK_DIRECTORY}/forked"):  # noqa: PTH110
                raise
            print(f"rollscope: cannot record {module.__name__}: {error!r}", file=sys.stderr)


def _run_shadowed_sitecustomize() -> None:
    """Run the environment's `sitecustomize`, which this module shadows."""
    hook_paths = [p for p in sys.path if os.path.exists(f"{p}/rollscope/hooks/sitecustomize.py")]  # noqa: PTH110
    spec = importlib.machinery.PathFinder.find_spec(
        __name__, [p for p in sys.path if p not in hook_paths]
    )
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AdapterFinder())  # pyright: ignore[reportArgumentType]
    if os.path.exists(f"{_HOOK_DIRECTORY}/checkout"):  # noqa: PTH110
        with open(f"{_HOOK_DIRECTORY}/checkout", "rb") as file:  # noqa: PTH123
            sys.meta_path.insert(1, _CheckoutFinder(*os.fsdecode(file.read()).split("\0")))  # pyright: ignore[reportArgumentType]
    if os.environ.get("PYTHONUNBUFFERED") == LINE_BUFFERED and sys.stdout:
        sys.stdout.reconfigure(write_through=False, line_buffering=True)  # pyright: ignore[reportAttributeAccessIssue]
    _run_shadowed_sitecustomize()
