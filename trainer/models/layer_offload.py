"""Running a model whose weights are fetched a layer at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from trainer.models import trainable_parameters

WeightFetcher = Callable[[str], Tensor]
"""Maps a parameter name to its replacement tensor."""


@contextmanager
def fetch_weights_by_layer(root: nn.Module, model: Any, fetch: WeightFetcher) -> Iterator[None]:
    """Replace parameters by `fetch(name)`: in `model`'s layers as they run, elsewhere always."""
    names = {weight: name for name, weight in root.named_parameters()}
    layers = trainable_parameters.get_decoder_layers(model)
    layer_modules = set(layers.modules())
    with ExitStack() as stack, ExitStack() as running:

        def enter_layer(layer: nn.Module, *_: Any) -> None:
            running.enter_context(_replace_parameters(list(layer.modules()), names, fetch))

        outer = [module for module in root.modules() if module not in layer_modules]
        stack.enter_context(_replace_parameters(outer, names, fetch))
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(enter_layer))
            register_exit_hook = partial(layer.register_forward_hook, always_call=True)
            stack.enter_context(register_exit_hook(lambda *_: running.close()))
        yield


@contextmanager
def _replace_parameters(
    modules: list[nn.Module], names: dict[Any, str], fetch: WeightFetcher
) -> Iterator[None]:
    slots: list[tuple[Any, str, Tensor]] = [
        (module._parameters, key, weight)
        for module in modules
        for key, weight in module.named_parameters(recurse=False)
    ]
    fetched_weights = {
        weight: fetch(names[weight]) for weight in dict.fromkeys(p[2] for p in slots)
    }
    try:
        for table, key, weight in slots:
            table[key] = fetched_weights[weight]
        yield
    finally:
        for table, key, weight in slots:
            table[key] = weight
