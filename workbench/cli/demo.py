"""Starting the demo run, if its models are cached or can be downloaded."""

import os
import threading
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants

from rollscope import InputError
from trainer.config import DEFAULT_RECIPE, resolve_config
from workbench.jobs import launch

HUB_TIMEOUT_SECONDS = 4.0
_REQUIRED_FILE_CHOICES = (
    ("config.json",),
    ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"),
    ("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model"),
)


def start_demo(output: Path, overrides: list[str]) -> Path | None:
    """Start the default recipe and return its run directory, or None if a model is unavailable."""
    resolved_config = resolve_config(DEFAULT_RECIPE, overrides)
    if missing := [note.text for note in resolved_config.notes if note.kind == "missing"]:
        raise InputError("\n".join(missing))
    models = [resolved_config.config.model.name, resolved_config.config.reward.model]
    hub_models = [name for name in models if not Path(name).expanduser().is_dir()]
    if hub_models and not is_model_downloadable(hub_models[0]):
        if uncached_models := [name for name in hub_models if not is_cached(name)]:
            reason = (
                "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the hub is unreachable"
            )
            print(
                f"No live run: {' and '.join(uncached_models)} must be downloaded from "
                f"the model hub, and {reason}. Opening the workbench on the sample runs.",
                flush=True,
            )
            return None
        # Otherwise each file of each model waits for the hub to time out, in forks too.
        os.environ["HF_HUB_OFFLINE"] = "1"
    run = launch.validate_new_run_directory(output, launch.generate_unique_name(output, "demo"))
    launch.start_trainer(run, [DEFAULT_RECIPE, *overrides, "--out", str(run)])
    print(f"Training {DEFAULT_RECIPE} in {run}. It continues if the workbench closes.", flush=True)
    return run


def is_cached(model: str) -> bool:
    def is_file_cached(file: str) -> bool:
        try:
            return isinstance(hub.try_to_load_from_cache(model, file), str)
        except ValueError:  # Not a valid name on the hub.
            return False

    return all(any(map(is_file_cached, choices)) for choices in _REQUIRED_FILE_CHOICES)


def is_model_downloadable(model: str, timeout_seconds: float = HUB_TIMEOUT_SECONDS) -> bool:
    if constants.HF_HUB_OFFLINE:
        return False
    has_responded = threading.Event()

    def request_metadata() -> None:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(model, "config.json"), timeout=timeout_seconds)
        except Exception:  # The hub's HTTP client, and so its errors, differ between releases.
            return
        has_responded.set()

    # The client's own timeout covers neither name resolution nor its retries.
    thread = threading.Thread(target=request_metadata, daemon=True)
    thread.start()
    thread.join(timeout_seconds)
    return has_responded.is_set()
