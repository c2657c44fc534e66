"""Methods that vLLM mixes into each of its workers, where the weights are."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from trainer.models.checksums import compute_layer_checksums


class WeightAccess:
    def rollscope_load(self: Any, weights: Iterable[tuple[str, Tensor]] | str) -> None:
        """Load `weights`: tensors, or a directory of them for a worker in another process."""
        if isinstance(weights, str):
            files = sorted(Path(weights).glob("*.safetensors"))
            weights = (item for file in files for item in load_file(file).items())
        self.reload_weights(weights_iterator=weights)
        # Before 0.36, vLLM does not repack an output head whose weights are tied to the embeddings.
        for head in filter(_is_packed_head, self.get_model().modules()):
            head.quant_method.process_weights_after_loading(head)

    @torch.inference_mode()
    def rollscope_checksums(self: Any) -> dict[str, str]:
        """Return this worker's checksums as strings, since vLLM's RPC is limited to int64."""
        rank = self.rank % self.parallel_config.tensor_parallel_size
        model = self.get_model()
        if hasattr(model, "get_language_model"):  # A vision tower has numbered layers too.
            model = model.get_language_model()
        weights = _iterate_local_weights(model, rank, self.model_config.dtype)
        return {layer: str(total) for layer, total in compute_layer_checksums(weights).items()}


def _iterate_local_weights(
    model: Any, rank: int, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yield this rank's weights. Replicated values are yielded only by the first rank."""
    seen = set()
    for path, module in model.named_modules():
        if _is_packed_head(module):  # All zeros, unless the kernel has a stale copy.
            yield (
                f"{path}.kernel",
                _unpack_cpu_weight(module, module.embedding_dim, dtype) - module.weight,
            )
        for name, parameter in module.named_parameters(recurse=False):
            if id(parameter) in seen:
                continue
            seen.add(id(parameter))
            weight = parameter
            if not parameter.numel() and hasattr(module, "cpu_linear"):
                width = getattr(module, "input_size_per_partition", module.input_size)
                weight = _unpack_cpu_weight(module, width, dtype)
            if rank and not _is_sharded(module, name):
                continue
            if rank % getattr(module, "num_kv_head_replicas", 1):
                weight = weight[: module.num_heads * module.head_size]
            yield f"{path}.{name}", weight


def _is_sharded(module: Any, name: str) -> bool:
    row_parallel = hasattr(module, "reduce_results") and hasattr(module, "input_is_parallel")
    is_replicated = "Replicated" in type(module).__name__ or (row_parallel and name == "bias")
    return getattr(module, "tp_size", 1) > 1 and not is_replicated


def _is_packed_head(module: Any) -> bool:
    return type(module).__name__ == "ParallelLMHead" and hasattr(module, "cpu_linear")


def _unpack_cpu_weight(layer: Any, width: int, dtype: torch.dtype) -> Tensor:
    """Recover the weight of a packed CPU `layer` by multiplying it with the identity."""
    return layer.quant_method.apply(layer, torch.eye(width, dtype=dtype), None).T
