"""Another trainer's Hugging Face checkpoints. Only safetensors are read, and no code is run."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import PreTrainedModel
from transformers.utils.hub import cached_file

from rollscope import InputError
from trainer.models.loader import get_adapter_base, require_all_weights

_MODEL_SUBDIRECTORIES = (
    ".",
    "actor/lora_adapter",
    "lora_adapter",
    "actor/huggingface",
    "huggingface",
)
_ADAPTER, _WEIGHTS, _INDEX = "adapter_model", "model.safetensors", "model.safetensors.index.json"
_NO_WEIGHTS = (
    "it has no weights in safetensors, and pickles such as .bin and .pt files are never read. "
    "verl writes safetensors with hf_model in actor.checkpoint.save_contents, and "
    "`python -m verl.model_merger merge` converts its shards"
)
_LOAD_ERRORS = (
    *(OSError, ValueError, KeyError, TypeError, ImportError, RuntimeError),
    *(SafetensorError, StrictDataclassError),
)


def find_model_directory(directory: Path) -> Path:
    """Return the subdirectory of `directory` that holds its adapter, or else its model."""
    markers = ("adapter_config.json", "config.json")
    candidates = (directory / model_directory for model_directory in _MODEL_SUBDIRECTORIES)
    return next((p for p in candidates if any((p / name).is_file() for name in markers)), directory)


def get_base_model_name(directory: Path) -> str | None:
    """Return the base model of the checkpoint's adapter, or None if it has no adapter."""
    return (
        get_adapter_base(str(find_model_directory(directory).absolute()), None)
        if directory.is_dir()
        else None
    )


def load_checkpoint(
    directory: Path, device: torch.device | str, base: str | None = None
) -> PreTrainedModel:
    """Load the checkpoint in `directory` in float32 and evaluation mode.

    LoRA adapters stay unmerged, and only they have `requires_grad`. `base` overrides the adapter's
    base model.
    """
    if not directory.is_dir():
        raise InputError(
            f"{directory} is not a directory. Specify a checkpoint, such as checkpoint-100."
        )
    model_directory = find_model_directory(directory)
    adapter_base_name = get_base_model_name(directory)
    if adapter_base_name is None:
        return load_full_model(str(model_directory.absolute()), device)
    model = load_full_model(base or adapter_base_name, device)
    try:
        return _attach_adapter(model, model_directory, device).eval()
    except _LOAD_ERRORS as error:
        raise _build_load_error(str(model_directory), error) from error


def load_full_model(name: str, device: torch.device | str) -> PreTrainedModel:
    """Load a full model from the directory or hub name `name`."""
    try:
        _require_safetensors(name)
        loaded_model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        require_all_weights(loaded_model[1])
    except _LOAD_ERRORS as error:
        raise _build_load_error(name, error) from error
    return loaded_model[0].to(device).eval()


def _require_safetensors(name: str) -> None:
    """Raise unless `name` is pure safetensors. An index or config could name a pickle."""

    def find_file(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False)

    def read_json(file: str) -> dict[str, Any]:
        return dict(json.loads(Path(path).read_text())) if (path := find_file(file)) else {}

    if not (config := read_json("config.json")):
        raise ValueError("it has no config.json")
    if config.get("transformers_weights") not in (None, _WEIGHTS, _INDEX):
        raise ValueError(f"its config.json names other weights than {_WEIGHTS}")
    shards = dict(read_json(_INDEX).get("weight_map", {})).values()
    if not (shards or find_file(_WEIGHTS)) or not all(
        str(s).endswith(".safetensors") for s in shards
    ):
        raise ValueError(_NO_WEIGHTS)
    if find_file("adapter_config.json"):
        raise ValueError("it is an adapter, but a full model is required")


def _attach_adapter(model: Any, model_directory: Path, device: torch.device | str) -> Any:
    import peft
    from safetensors.torch import load_file

    if not (file := model_directory / f"{_ADAPTER}.safetensors").is_file():
        raise ValueError(_NO_WEIGHTS)
    with warnings.catch_warnings(action="ignore"):
        config: Any = peft.PeftConfig.from_pretrained(str(model_directory.absolute()))
        if not isinstance(config, peft.LoraConfig) or config.megatron_config:
            raise ValueError("its adapter is not a plain LoRA. Merge it into its base")
        config.inference_mode = False
        peft_model: Any = peft.get_peft_model(model, config)
        weights = load_file(file, device=str(device))
        expected = peft.get_peft_model_state_dict(peft_model, save_embedding_layers=False)
        if missing := sorted(expected.keys() - weights.keys()):
            raise ValueError(f"its adapter lacks weights such as {missing[0]}")
        peft.set_peft_model_state_dict(peft_model, weights)
    return peft_model.get_base_model()


def _build_load_error(name: str, error: Exception) -> InputError:
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
    return InputError(
        f"Cannot load the model in {name}: {reason}. Specify a complete Hugging Face "
        "model or LoRA adapter that needs no custom code."
    )
