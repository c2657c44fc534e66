"""Write a checkpoint as a Hugging Face model, with any LoRA adapters merged in."""

import shutil
from pathlib import Path

from rollscope import InputError
from store import Run
from trainer.config import build_config
from trainer.config.code_trust import get_last_launch


def write_model(run: Run, checkpoint: Path, out: Path) -> None:
    from safetensors.torch import load_file

    from trainer.models import factory, loader, trainable_parameters, versions

    config = versions.pin_models(build_config(run.info().config), get_last_launch(run))
    settings = config.model
    model = loader.load_causal_lm(settings.name, settings.revision, "model.name")
    peft_model = None
    if settings.lora.rank:
        peft_model = trainable_parameters.add_lora(model, settings.lora, settings.train_layers)
    weights = {
        name.removeprefix("model."): weight
        for name, weight in load_file(checkpoint / "policy.safetensors").items()
        if name.startswith("model.")
    }
    if model.load_state_dict(weights, strict=False).unexpected_keys:
        raise InputError(f"{settings.name} has changed since {checkpoint} was saved. Restore it.")
    (peft_model.merge_and_unload() if peft_model else model).save_pretrained(out)
    factory.load_tokenizer(config).save_pretrained(out)
    for file in out.glob("*.safetensors"):
        shutil.copymode(out / "config.json", file)
