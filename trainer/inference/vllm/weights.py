"""The policy's weights as vLLM loads them: under the names in the model's files, LoRA merged."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from trainer.models.checksums import get_layer_label
from trainer.models.sharding import gather_full_tensor
from trainer.models.trainable_parameters import get_text_model

BUCKET_BYTES = 2**28
_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16"}


def get_model_shape(config: Any) -> dict[str, int]:
    names = ("num_hidden_layers", "hidden_size", "vocab_size")
    return {name: getattr(config, name, 0) for name in names}


def export_weights(
    model: Any, dtype: torch.dtype, layers: set[str] | None
) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights of `layers`, by whole layer, since vLLM fuses weights within one.

    If the model is sharded, every process must exhaust the iterator.
    """
    used_parameters = {
        *get_text_model(model).parameters(),
        *model.get_output_embeddings().parameters(),
    }
    names: dict[str, list[str]] = {}
    for name, weight in model.named_parameters():
        if (
            weight in used_parameters
            and ".lora_" not in name
            and (layers is None or get_layer_label(name) in layers)
        ):
            names.setdefault(get_layer_label(name), []).append(name)
    for layer in names.values():
        merged_weights = {
            n.replace(".base_layer", ""): gather_full_tensor(_merge_lora_weight(model, n), dtype)
            for n in layer
        }
        yield from revert_weight_conversion(model, merged_weights).items()


@torch.no_grad()
def _merge_lora_weight(model: Any, name: str) -> Tensor:
    weight = model.get_parameter(name).detach()
    path, separator, kind = name.partition(".base_layer.")
    if not separator or kind != "weight":
        return weight
    layer = model.get_submodule(path)
    return weight.float() + layer.get_delta_weight(layer.active_adapters[0])


def iterate_buckets(named_weights: Iterable[tuple[str, Tensor]]) -> Iterator[list[memoryview]]:
    """Yield `named_weights` as safetensors files (buffer lists) of about `BUCKET_BYTES`."""
    bucket, size = {}, 0
    for name, weight in named_weights:
        bucket[name], size = weight.cpu().contiguous(), size + weight.nbytes
        if size >= BUCKET_BYTES:
            yield _serialize_safetensors(bucket)
            bucket, size = {}, 0
    if bucket:
        yield _serialize_safetensors(bucket)


def _serialize_safetensors(tensors: dict[str, Tensor]) -> list[memoryview]:
    """Serialize `tensors` without copying. The library's writer copies each one twice."""
    header, buffers, start = {}, [], 0
    for name, tensor in tensors.items():
        offsets = [start, start := start + tensor.nbytes]
        header[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
        buffers.append(tensor.flatten().view(torch.uint8).numpy().data)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *buffers]
