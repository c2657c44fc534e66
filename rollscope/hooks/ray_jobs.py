"""Keeping the hooks in a Ray job that sets its own PYTHONPATH, as slime's scripts do."""

from functools import partial
from types import ModuleType
from typing import Any

from rollscope.hooks.function_wrapper import wrap_attribute
from rollscope.hooks.hook_config import HookConfig


def patch_module(module: ModuleType, hook_config: HookConfig) -> None:
    wrap_attribute(module.JobSubmissionClient, "submit_job", partial(_submit_job, hook_config))


def _submit_job(hook_config: HookConfig, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Add the hook directory to the job's PYTHONPATH. A node without that directory ignores it."""
    environment = kwargs.get("runtime_env") or {}
    variables = environment.get("env_vars") or {}
    if path := variables.get("PYTHONPATH"):
        variables = {**variables, "PYTHONPATH": hook_config.prepend_hook(path)}
        kwargs["runtime_env"] = {**environment, "env_vars": variables}
    return original(*args, **kwargs)
