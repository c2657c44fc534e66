"""Check for the `train` extra, without importing its packages."""

from importlib.util import find_spec

from rollscope import InputError

_PACKAGES = ("torch", "transformers", "accelerate", "safetensors", "huggingface_hub")


def require_train_extra(feature: str = "Training") -> None:
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise InputError(
            f"{feature} needs the train extra ({missing[0]} is not installed). "
            'Install as before, with the extra: pip install ".[train]" in a clone, or '
            'pip install "rollscope[train] @ git+URL".'
        )
