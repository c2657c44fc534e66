"""Model and tokenizer loading from the hub or a directory."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from huggingface_hub import constants, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file, find_adapter_config_file

from rollscope import InputError
from trainer.models import tiny_model

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

_MAX_HUB_TIMEOUT_SECONDS = 2_000_000
"""Past 2**31 ms, the hub's HTTP client raises OverflowError whenever it opens a connection."""

constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_HUB_TIMEOUT_SECONDS)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@contextmanager
def translate_load_errors(key: str, name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError, SafetensorError) as error:
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise InputError(
            f"Cannot load '{name}' as {kind}. Set {key} to a Hugging Face name or a "
            "local directory. If the name is correct, check that the hub is reachable "
            "and, for a gated model, that you are logged in.\nTransformers error: "
            f"{reason}"
        ) from error


def get_adapter_base(name: str, revision: str | None) -> str | None:
    """Return the base model of the PEFT adapter `name`, or None if it is not an adapter."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if name != tiny_model.NAME and (file := find_adapter_config_file(name, revision=revision)):
            return str(json.loads(Path(file).read_text())["base_model_name_or_path"])
    return None


def load_tokenizer(name: str, revision: str | None, key: str) -> Any:
    if name == tiny_model.NAME:
        return tiny_model.build_tokenizer()
    lacks_tokenizer = Path(name).is_dir() and not any(Path(name).glob("tokenizer*.json"))
    if lacks_tokenizer and (base := get_adapter_base(name, revision)):
        name, revision = base, None
    with translate_load_errors(key, name, "a tokenizer"):
        return transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )


def load_causal_lm(name: str, revision: str | None, key: str) -> Any:
    """Load `name` in float32 and evaluation mode, which disables dropout.

    A saved adapter is merged into its base, so that the reference includes it.
    """
    if name == tiny_model.NAME:
        return tiny_model.build_model()
    base = get_adapter_base(name, revision)
    with translate_load_errors(key, name, "a causal language model"):
        model = _load_pretrained(base or name, None if base else revision, torch.float32)
        return (_merge_adapter(model, name, revision) if base else model).eval()


def map_causal_lm(name: str, revision: str | None, key: str) -> Any:
    """Load `name` memory-mapped in its stored dtype, if all weights have the same dtype."""
    if name == tiny_model.NAME or get_adapter_base(name, revision):
        return load_causal_lm(name, revision, key)
    with translate_load_errors(key, name, "a causal language model"):
        model = _load_pretrained(name, revision, "auto")
        config: Any = cached_file(name, "config.json", revision=revision)
        stored_dtypes = set()
        for file in Path(config).parent.glob("*.safetensors"):
            with safe_open(file, "pt") as tensors:
                stored_dtypes |= {tensors.get_slice(n).get_dtype() for n in tensors.keys()}  # noqa: SIM118
    if {_FLOATS[kind] for kind in stored_dtypes & set(_FLOATS)} != {model.dtype}:
        return load_causal_lm(name, revision, key)  # Loading rounded some weights.
    model.config.dtype = torch.float32
    with init_empty_weights(include_buffers=False):
        float32_model: Any = transformers.AutoModelForCausalLM.from_config(model.config)
    saved_keys = model.state_dict().keys()
    for path, buffer in model.named_buffers():  # Computed buffers may have been rounded.
        if buffer.is_floating_point():
            buffer.data = (
                buffer.data.float() if path in saved_keys else float32_model.get_buffer(path)
            )
    return model.eval()


def _load_pretrained(name: str, revision: str | None, dtype: torch.dtype | str) -> Any:
    loaded_model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        name, revision=revision, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    require_all_weights(loaded_model[1])
    return loaded_model[0]


def _merge_adapter(model: Any, adapter: str, revision: str | None) -> Any:
    import peft

    peft_model: Any = peft.PeftModel.from_pretrained(model, adapter, revision=revision)
    if not hasattr(peft_model.base_model, "merge_and_unload"):
        raise ValueError("it is a kind of adapter that cannot be merged into its base.")
    return peft_model.merge_and_unload().requires_grad_()


def require_all_weights(report: dict[str, Any]) -> None:
    """Raise if `report` lists missing weights, which transformers initializes randomly."""
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"its files lack weights such as {missing[0]}.")


def get_hub_commit(name: str, revision: str | None) -> str | None:
    """Return the hub commit of the cached model `name`, or None for a local directory."""
    if Path(name).exists():
        return None
    files = ("config.json", "adapter_config.json", "tokenizer_config.json")
    paths = (try_to_load_from_cache(name, file, revision=revision) for file in files)
    return next((Path(path).parent.name for path in paths if isinstance(path, str)), None)


def get_context_length(model: Any) -> int | None:
    config = model.config.get_text_config()
    lengths = (getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len"))
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)
