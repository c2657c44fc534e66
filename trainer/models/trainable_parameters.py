"""Choosing which weights train: all, the top layers, or LoRA adapters."""

import copy
import functools
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rollscope import InputError
from trainer.config.rollout_settings import LoraSettings, ModelSettings


def get_text_model(model: Any) -> nn.Module:
    """Return the language model of `model`, without any vision or audio tower."""
    return getattr(model.base_model, "language_model", model)


def get_decoder_layers(model: Any) -> nn.ModuleList:
    lists = [
        module for module in get_text_model(model).modules() if isinstance(module, nn.ModuleList)
    ]
    if not lists:
        raise InputError(
            f"Cannot find the layers of {type(model).__name__}. Set model.train_layers=null and "
            "model.gradient_checkpointing=false."
        )
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    return next((layers for layers in lists if len(layers) == depth), max(lists, key=len))


def freeze_parameters(model: Any, settings: ModelSettings) -> None:
    """Set `requires_grad` only on the base weights that `settings` trains."""
    model.requires_grad_(settings.train_layers is None and not settings.lora.rank)
    if settings.train_layers is None or settings.lora.rank:
        return
    layers = get_decoder_layers(model)
    layers[max(0, len(layers) - settings.train_layers) :].requires_grad_(True)
    for kind, module in _iterate_non_layer_modules(model):
        if kind in settings.train_also:
            module.requires_grad_(True)


def _iterate_non_layer_modules(model: Any) -> Iterator[tuple[str, nn.Module]]:
    layer_modules = set(get_decoder_layers(model).modules())
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    for name, module in model.named_modules():
        if module is embeddings:
            yield "embeddings", module
        elif module is head and module.weight is not embeddings.weight:
            yield "head", module
        elif module not in layer_modules and isinstance(module, nn.Embedding):
            yield "positions", module
        elif module not in layer_modules and "Norm" in type(module).__name__ and "emb" not in name:
            yield "final_norm", module


def add_lora(model: Any, lora: LoraSettings, train_layers: int | None) -> Any:
    """Add adapters in place, and return peft's wrapper, which can merge them."""
    from peft import LoraConfig, get_peft_model

    targets = "all-linear" if lora.targets == ("all-linear",) else list(lora.targets)
    alpha: Any = lora.alpha
    try:
        with warnings.catch_warnings(action="ignore"), _present_as_float32(model):
            config = LoraConfig(r=lora.rank, lora_alpha=alpha, target_modules=targets)
            wrapper = get_peft_model(model, config)
    except ValueError as error:
        names = {name.split(".")[-1] for name, _ in get_decoder_layers(model)[0].named_modules()}
        raise InputError(
            f"model.lora.targets={list(lora.targets)} does not match this model. Use "
            f"all-linear, or linear modules among: {', '.join(sorted(names - {''}))}."
        ) from error
    if train_layers is not None:
        layers = get_decoder_layers(model)
        layers[: max(0, len(layers) - train_layers)].requires_grad_(False)
    model.eval()
    return wrapper


@contextmanager
def _present_as_float32(model: Any) -> Iterator[None]:
    """Present `model` as float32, since PEFT rounds a new adapter to its layer's dtype."""
    originals = [(weight, weight.data) for weight in model.parameters()]
    for weight, data in originals:
        weight.data = data.new_zeros((), dtype=torch.float32).expand(data.shape)
    try:
        yield
    finally:
        for weight, data in originals:
            weight.data = data


def create_frozen_copy[ModuleT: nn.Module](
    module: ModuleT, unshared_names: Collection[str] = ()
) -> ModuleT:
    """Return a frozen copy of `module`, which shares its frozen weights except `unshared_names`."""
    frozen_weights = (
        w for n, w in module.named_parameters() if not (w.requires_grad or n in unshared_names)
    )
    shared_weights = {id(weight): weight for weight in frozen_weights}
    return copy.deepcopy(module, shared_weights).requires_grad_(False)


def copy_with_weights[ModuleT: nn.Module](
    module: ModuleT, transform: Callable[[Tensor], Tensor]
) -> ModuleT:
    """Return a frozen copy of `module` in which each weight is `transform(weight)`."""
    weights = {
        id(w): nn.Parameter(transform(w.data), requires_grad=False) for w in module.parameters()
    }
    return copy.deepcopy(module, weights)


def get_frozen_matrices(model: Any) -> set[Tensor]:
    """Return the frozen linear weights, which can be stored in the autocast dtype losslessly."""
    modules = get_decoder_layers(model).modules()
    return {m.weight for m in modules if isinstance(m, nn.Linear) and not m.weight.requires_grad}


def downcast_frozen_weights(model: Any, dtype: torch.dtype) -> None:
    for weight in get_frozen_matrices(model):
        weight.data = weight.data.to(dtype)


def checkpoint_layers(model: Any) -> None:
    """Enable gradient checkpointing without training mode, which would enable dropout."""
    for layer in get_decoder_layers(model):
        layer.forward = functools.partial(_run_checkpointed, layer.forward)


def _run_checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def get_layer_name(parameter_name: str) -> str:
    """Return the layer name under which the gradient norm of `parameter_name` is recorded."""
    name = parameter_name.removeprefix("model.")
    if name.startswith("value_head"):
        return "value_head"
    match = re.search(r"\.(\d+)\.", name)
    return f"layer.{match[1]}" if match else name.rpartition(".")[0].split(".")[-1] or name
