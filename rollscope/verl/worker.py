"""Hooks in verl's training workers, which capture each update and apply a fork's learning rate."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from rollscope.hooks import optimizers, updates
from rollscope.hooks.function_wrapper import wrap_attribute
from rollscope.hooks.hook_config import HookConfig
from rollscope.hooks.tensors import to_numpy
from rollscope.hooks.updates import ObservedUpdate
from rollscope.verl.errors import suppress_and_warn

_OUTPUTS = {"logp": "log_probs", "entropy": "entropy"}
_SECTIONS = {"actor": "actor_rollout_ref.actor.optim", "critic": "critic.optim"}


def get_updates_directory(hook_config: HookConfig) -> Path:
    return hook_config.directory / "updates"


def patch_module(module: ModuleType, hook_config: HookConfig) -> None:
    wrap_attribute(module.BaseEngine, "train_batch", partial(_train_batch, hook_config))


def attach_fsdp(module: ModuleType, hook_config: HookConfig) -> None:
    if hook_config.relaunched:
        wrap_attribute(module.FSDPEngine, "load_checkpoint", partial(_load_checkpoint, hook_config))


def _load_checkpoint(
    hook_config: HookConfig, original: Any, engine: Any, local_path: str, *args: Any, **kwargs: Any
) -> None:
    original(engine, local_path, *args, **kwargs)
    section = _SECTIONS[Path(local_path).name]
    names = ("lr", "betas", "weight_decay")
    changed_settings = {
        n: hook_config.overrides[key]
        for n in names
        if (key := f"{section}.{n}") in hook_config.overrides
    }
    optimizers.override_settings(engine.optimizer, engine.lr_scheduler, changed_settings)


def _train_batch(
    hook_config: HookConfig, original: Any, engine: Any, data: Any, loss_function: Any
) -> Any:
    state = vars(engine).setdefault("_rollscope", {"count": 0, "rate_known": False})
    state["count"] += 1
    observed_update, lr_estimator, passes = ObservedUpdate(), None, []
    with suppress_and_warn("an update"):
        observed_update.lr = float(engine.optimizer.param_groups[0]["lr"])
        observed_update.model = (
            "critic" if engine.model_config.model_type == "value_model" else "policy"
        )
        if observed_update.lr and not state["rate_known"]:
            lr_estimator = optimizers.EffectiveLrEstimator(engine.optimizer)

    def compute_loss(**loss_inputs: Any) -> Any:
        with suppress_and_warn("an update"):
            if "log_probs" in loss_inputs.get("model_output", ()):
                passes.append(
                    _register_gradient_hooks(loss_inputs["model_output"], loss_inputs["data"])
                )
        return loss_function(**loss_inputs)

    scaler = getattr(engine, "scaler", None)
    scale = scaler.get_scale() if scaler else 1.0
    outputs = original(engine, data, compute_loss)
    with suppress_and_warn("an update"):
        if engine.is_mp_src_rank_with_outputs():
            observed_update.grad_norm = float(outputs["metrics"]["grad_norm"])
            observed_update.lr_from_weights = lr_estimator.measure_lr() if lr_estimator else None
            state["rate_known"] |= observed_update.lr_from_weights is not None
            scale *= engine.get_data_parallel_size()  # Their gradients are averaged.
            observed_update.rows = [
                row
                for loss_inputs, grads in passes
                for row in _iterate_gradient_rows(loss_inputs, grads, scale)
            ]
            observed_update.save_parquet(
                get_updates_directory(hook_config)
                / f"{state['count']:09d}-{torch.distributed.get_rank()}.parquet"
            )
    return outputs


def _register_gradient_hooks(model_output: dict[str, Any], data: Any) -> tuple[Any, dict[str, Any]]:
    gradients: dict[str, Any] = {}
    for name, output_name in _OUTPUTS.items():
        if getattr(model_output.get(output_name), "requires_grad", False):
            model_output[output_name].register_hook(partial(gradients.__setitem__, name))
    return [data[name] for name in ("prompts", "responses", "advantages")], gradients


def _iterate_gradient_rows(
    columns: Any, gradients: dict[str, Any], scale: float
) -> Iterator[dict[str, Any]]:
    """Yield each rollout's loss gradients.

    An output has an entry per input token, for the next token.
    """
    by_row = {name: grad.unbind() for name, grad in gradients.items() if grad is not None}
    for index, row in enumerate(zip(*(column.unbind() for column in columns), strict=True)):
        prompt, response, advantages = map(to_numpy, row)
        sequence_gradients = {name: to_numpy(rows[index]) / scale for name, rows in by_row.items()}
        if any(
            len(values) != len(prompt) + len(response) for values in sequence_gradients.values()
        ):
            raise ValueError("the model's outputs are not aligned with its inputs")
        response_gradients = {
            name: values[len(prompt) - 1 : -1] for name, values in sequence_gradients.items()
        }
        # Otherwise the row is padding.
        if any(values.any() for values in response_gradients.values()) or len(response) > 1:
            yield {
                "key": updates.compute_rollout_key(prompt, response, advantages),
                **response_gradients,
            }
