"""Applies a fork's settings in verl's first process, and passes the hooks to Ray's workers."""

import importlib
import json
import os
from functools import partial
from types import ModuleType
from typing import Any

from rollscope.hooks.function_wrapper import wrap_attribute
from rollscope.hooks.hook_config import HookConfig

_JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_DUMP_DIRECTORY_KEYS = ("rollout_data_dir", "validation_data_dir")


def patch_module(module: ModuleType, hook_config: HookConfig) -> None:
    wrap_attribute(importlib.import_module("ray"), "init", partial(_init_ray, hook_config))
    # A socket path is limited to 107 bytes.
    if temporary_directory := os.environ.get("RAY_TMPDIR"):
        os.environ["RAY_TMPDIR"] = hook_config.restore_paths(temporary_directory)
    if hook_config.relaunched:
        from hydra._internal.hydra import Hydra  # pyright: ignore[reportMissingImports]

        wrap_attribute(Hydra, "run", partial(_run_with_overrides, hook_config))


def _init_ray(hook_config: HookConfig, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Add the hooks to `runtime_env`, since the workers of a running cluster inherit no variables.

    verl has already merged the user's `runtime_env` over its defaults. Ray rejects a variable that
    both the driver and its submitted job set, so the required variables are removed from the job's.
    """
    runtime_env = dict(kwargs.get("runtime_env") or {})
    variables = dict(runtime_env.get("env_vars") or {})
    job_config = json.loads(os.environ.get(_JOB_CONFIG_VARIABLE, "{}"))
    job_variables = (job_config.get("runtime_env") or {}).get("env_vars") or {}
    path = {**os.environ, **job_variables, **variables}.get("PYTHONPATH")
    required = {"PYTHONPATH": hook_config.prepend_hook(path)}
    if hook_config.output:
        required["VERL_FILE_LOGGER_PATH"] = f"{hook_config.output}/metrics.jsonl"
        required["TENSORBOARD_DIR"] = f"{hook_config.output}/tensorboard"
    if conflicts := required.keys() & job_variables.keys():
        for name in conflicts:
            del job_variables[name]
        os.environ[_JOB_CONFIG_VARIABLE] = json.dumps(job_config)
    kwargs["runtime_env"] = runtime_env | {"env_vars": variables | required}
    return original(*args, **kwargs)


def _run_with_overrides(hook_config: HookConfig, original: Any, hydra: Any, **kwargs: Any) -> Any:
    """Append the fork's overrides.

    The last override wins in Hydra, so they replace a shell script's.
    """
    settings = hook_config.overrides | {
        "trainer.resume_mode": "resume_path" if hook_config.checkpoint else "disable",
        "trainer.resume_from_path": hook_config.checkpoint,
        "trainer.del_local_ckpt_after_load": False,
    }
    if hook_config.output:
        settings |= {
            "trainer.default_local_dir": hook_config.output,
            "trainer.default_hdfs_dir": None,
            "global_profiler.save_path": f"{hook_config.output}/profile",
            "hydra.run.dir": f"{hook_config.output}/hydra",
        }
    added_overrides = [f"++{key}={json.dumps(value)}" for key, value in settings.items()]
    task = partial(_run_task, hook_config, kwargs["task_function"])
    changed_kwargs = {"overrides": [*kwargs["overrides"], *added_overrides], "task_function": task}
    return original(hydra, **kwargs | changed_kwargs)


def _run_task(hook_config: HookConfig, task: Any, config: Any) -> Any:
    for name in _DUMP_DIRECTORY_KEYS:
        if hook_config.output and config.trainer.get(name):
            config.trainer[name] = f"{hook_config.output}/{name.removesuffix('_dir')}"
    return task(config)
