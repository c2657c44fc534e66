"""Model sizes from config.json alone, by tracing the model on fake tensors."""

import copy
import functools
import logging
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from rollscope import InputError
from trainer.config.rollout_settings import ModelSettings
from trainer.models import loader, tiny_model, trainable_parameters

_TRACED_TOKENS = 64


@dataclass(frozen=True)
class ModelSizes:
    """Parameter counts, except for the fields named in bytes."""

    total: int
    """All parameters, excluding adapters."""
    trained: int
    adapters: int
    matrices: int
    """Linear weights of the decoder layers, which are stored in `model.dtype` if frozen."""
    frozen_matrices: int
    non_layer: int
    """Parameters outside the decoder layers: mostly the embeddings and the head."""
    trained_non_layer: int
    head: int
    """Parameters of the output head, unless it is tied to the embeddings."""
    trained_head: int
    layer: int
    """Parameters of the largest layer."""
    backward_layers: int
    """How many layers the gradient passes through."""
    activation_bytes: int
    """Bytes per token saved for the backward pass."""
    cached_values: int
    """Keys and values for each token, over all layers."""
    width: int
    vocabulary: int
    context: int | None
    capped_logits: bool


@functools.cache
def compute_model_sizes(settings: ModelSettings, key: str = "model.name") -> ModelSizes:
    config = _read_config(settings, key)
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"'{settings.name}' is quantized, but training needs unquantized weights. "
            f"Set {key} to the original model."
        )
    with (
        loader.translate_load_errors(key, settings.name, "a causal language model"),
        torch.device("meta"),
    ):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    total = _count_elements(model.parameters())
    matrices = _count_elements(
        trainable_parameters.get_frozen_matrices(model.requires_grad_(False))
    )
    trainable_parameters.freeze_parameters(model, settings)
    if settings.lora.rank:
        with torch.device("meta"):
            trainable_parameters.add_lora(model, settings.lora, settings.train_layers)
    layers, text = trainable_parameters.get_decoder_layers(model), config.get_text_config()
    non_layer = set(model.parameters()) - set(layers.parameters())
    head = set(model.parameters()) - set(model.base_model.parameters())
    embeddings = model.get_input_embeddings()
    is_trainable = [
        any(weight.requires_grad for weight in module.parameters()) for module in layers
    ]
    is_trainable[0] |= any(
        m.weight.requires_grad for m in model.modules() if type(m) is type(embeddings)
    )
    backward_layers = len(layers) - [*is_trainable, True].index(True)
    return ModelSizes(
        total=total,
        trained=_count_elements(model.parameters(), trained=True),
        adapters=_count_elements(model.parameters()) - total,
        matrices=matrices,
        frozen_matrices=_count_elements(trainable_parameters.get_frozen_matrices(model)),
        non_layer=_count_elements(non_layer),
        trained_non_layer=_count_elements(non_layer, trained=True),
        head=_count_elements(head),
        trained_head=_count_elements(head, trained=True),
        layer=max(_count_elements(layer.parameters()) for layer in layers),
        backward_layers=backward_layers,
        activation_bytes=_trace_activation_bytes(model, settings.dtype)
        or backward_layers * _estimate_layer_bytes(text, settings.dtype),
        cached_values=len(layers) * _count_kv_values(text),
        width=model.get_output_embeddings().in_features,
        vocabulary=embeddings.num_embeddings,
        context=loader.get_context_length(model),
        capped_logits=bool(getattr(text, "final_logit_softcapping", None)),
    )


def _read_config(settings: ModelSettings, key: str) -> Any:
    if settings.name == tiny_model.NAME:
        return tiny_model.build_model().config
    base = loader.get_adapter_base(settings.name, settings.revision)
    with loader.translate_load_errors(key, settings.name, "a model's config.json"):
        return transformers.AutoConfig.from_pretrained(
            base or settings.name,
            revision=None if base else settings.revision,
            trust_remote_code=False,
        )


def _count_elements(weights: Any, trained: bool = False) -> int:
    return sum(weight.numel() for weight in weights if weight.requires_grad or not trained)


def _count_kv_values(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", None)
    if not heads:  # A recurrent model's state does not grow.
        return 0
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * size * (getattr(config, "num_key_value_heads", None) or heads)


def _trace_activation_bytes(model: Any, dtype: str) -> int | None:
    """Return activation bytes per token. The difference of two lengths excludes the weights."""
    logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)
    with FakeTensorMode(allow_non_fake_inputs=True):  # pyright: ignore[reportCallIssue]
        fakes: dict[int, Any] = {
            id(b): torch.empty(b.shape, dtype=b.dtype) for b in model.buffers()
        }
        for weight in model.parameters():
            fakes[id(weight)] = nn.Parameter(torch.empty(weight.shape), weight.requires_grad)
        try:
            model = copy.deepcopy(model, fakes)
            short, long = (_measure_saved_bytes(model, n * _TRACED_TOKENS, dtype) for n in (1, 2))
        except Exception:  # Data-dependent control flow, as in a mixture of experts.
            return None
    return (long - short) // _TRACED_TOKENS


def _estimate_layer_bytes(config: Any, dtype: str) -> int:
    """Estimate a Llama-style layer's activation bytes per token, with float32 norms."""
    width, experts = config.hidden_size, getattr(config, "num_experts_per_tok", None) or 1
    sizes = (getattr(config, key, None) for key in ("moe_intermediate_size", "intermediate_size"))
    inner = next(filter(None, sizes), 4 * width)
    low_precision_count = 7 * width + experts * (2 * width + 4 * inner)
    return 16 * width + low_precision_count * getattr(torch, dtype).itemsize


def _measure_saved_bytes(model: Any, tokens: int, dtype: str) -> int:
    saved_tensors: list[Tensor] = []
    with (
        torch.enable_grad(),
        torch.autocast("cpu", torch.bfloat16, dtype == "bfloat16"),
        torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda packed: packed),
    ):
        model.base_model(input_ids=torch.zeros((1, tokens), dtype=torch.long), use_cache=False)
    storages = {id(s): s for s in (tensor.untyped_storage() for tensor in saved_tensors)}
    return sum(storage.nbytes() for storage in storages.values())


@functools.cache
def count_parameters(name: str, key: str) -> int:
    """Return the size of a model that only runs inference, which the setting `key` names."""
    with loader.translate_load_errors(key, name, "a model's config.json"), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        return _count_elements(transformers.AutoModel.from_config(config).parameters())
