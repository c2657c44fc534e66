"""Construction of the policy, reference and critic from a config."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from rollscope import InputError
from trainer.config import RunConfig
from trainer.models import loader, sharding, trainable_parameters
from trainer.models.capabilities import ModelCapabilities, detect_capabilities
from trainer.models.layer_offload import fetch_weights_by_layer
from trainer.models.network import Network
from trainer.runtime.state import RandomStream, seed_globals


@dataclass(frozen=True)
class Networks:
    tokenizer: Any
    policy: Network
    reference: Network | None
    critic: Network | None
    """A separate critic. A value head is part of the policy."""


def load_tokenizer(config: RunConfig) -> Any:
    if config.model.tokenizer:
        return loader.load_tokenizer(config.model.tokenizer, None, "model.tokenizer")
    return loader.load_tokenizer(config.model.name, config.model.revision, "model.name")


def build_networks(
    config: RunConfig, device: torch.device, mesh: DeviceMesh | None = None
) -> Networks:
    """Build the networks. With a `mesh`, each process loads one layer at a time and shards it."""
    settings, dtype = config.model, getattr(torch, config.model.dtype)
    model = _load_model(settings.name, settings.revision, "model.name", mesh)
    tokenizer = load_tokenizer(config)
    capabilities = _inspect_model(model, tokenizer, settings.name, device, mesh)
    trainable_parameters.freeze_parameters(model, settings)
    shared_frozen_weights: list[tuple[str, Tensor]] = []

    def build_reference() -> Network:
        copy = (
            trainable_parameters.copy_with_weights(model, lambda data: data)
            if mesh
            else trainable_parameters.create_frozen_copy(model)
        )
        shared_frozen_weights.extend(
            (n, w) for n, w in model.named_parameters() if not w.requires_grad
        )
        return Network(copy, capabilities, dtype, config.trainer_temperature, with_entropy=False)

    reference = build_reference() if config.kl.reference and not config.warmup.steps else None
    seed_globals(config.seed, RandomStream.INIT)
    _add_adapters(model, config)
    if type(model.get_output_embeddings()) is not nn.Linear:  # It has a LoRA adapter.
        capabilities = replace(capabilities, linear_head=False)
    if config.kl.reference and config.warmup.steps:  # It needs the adapters that warm up.
        reference = build_reference()
    head = _build_value_head(model, config) if config.critic.kind == "head" else None
    policy = Network(
        model, capabilities, dtype, config.trainer_temperature, head, config.critic.detach
    )
    names = {weight: name for name, weight in model.named_parameters()}
    shared_names = {name: names[weight] for name, weight in shared_frozen_weights}
    shared_frozen_weights.clear()
    del names  # These references would keep unsharded layers alive.
    _move_to_device(policy, device, mesh)
    if reference:
        _move_to_device(reference, device, mesh)
    if reference and mesh:
        get_parameter = reference.model.get_parameter
        sharding.share_storage(
            (get_parameter(reference_name), model.get_parameter(policy_name))
            for reference_name, policy_name in shared_names.items()
        )
    critic = None
    if config.critic.kind == "separate":
        critic = build_critic(config, tokenizer, device, mesh)
    return Networks(tokenizer, policy, reference, critic)


def _load_model(name: str, revision: str | None, key: str, mesh: DeviceMesh | None) -> Any:
    return (loader.map_causal_lm if mesh else loader.load_causal_lm)(name, revision, key)


def _inspect_model(
    model: Any, tokenizer: Any, name: str, device: torch.device, mesh: DeviceMesh | None
) -> ModelCapabilities:
    _check_vocabulary(model, tokenizer, name)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    if not mesh and device.type == "cpu":
        return detect_capabilities(model, name)
    weights = dict(model.named_parameters())
    with fetch_weights_by_layer(
        model, model, lambda key: weights[key].data.to(device, torch.float32)
    ):
        return detect_capabilities(model, name)


def _move_to_device(network: Network, device: torch.device, mesh: DeviceMesh | None) -> None:
    network.device = device
    if mesh:
        network.skeleton = [
            trainable_parameters.copy_with_weights(
                network, lambda data: torch.empty(0, device=device)
            )
        ]
        sharding.shard_network(network, mesh)
        return
    if network.dtype != torch.float32:
        trainable_parameters.downcast_frozen_weights(network.model, network.dtype)
    network.to(device)


def _build_value_head(model: Any, config: RunConfig) -> nn.Module:
    hidden_size = _get_hidden_size(model)
    head = nn.Sequential(
        nn.Linear(hidden_size, 2 * hidden_size), nn.ReLU(), nn.Linear(2 * hidden_size, 1)
    )
    if config.critic.head_init == "zero":
        for weight in head[-1].parameters():
            nn.init.zeros_(weight)
    return head


def build_critic(
    config: RunConfig, tokenizer: Any, device: torch.device, mesh: DeviceMesh | None
) -> Network:
    name = config.critic.model or config.model.name
    revision = config.model.revision if name == config.model.name else None
    model = _load_model(name, revision, "critic.model", mesh)
    capabilities = _inspect_model(model, tokenizer, name, device, mesh)
    trainable_parameters.freeze_parameters(model, config.model)
    seed_globals(config.seed, RandomStream.INIT, 1)
    _add_adapters(model, config)
    for weight in set(model.parameters()) - set(model.base_model.parameters()):
        weight.requires_grad_(False)
    head = nn.Linear(_get_hidden_size(model), 1)
    nn.init.zeros_(head.bias)
    nn.init.normal_(head.weight, std=1 / (head.in_features + 1))
    critic = Network(model, capabilities, getattr(torch, config.model.dtype), None, head)
    _move_to_device(critic, device, mesh)
    return critic


def _add_adapters(model: Any, config: RunConfig) -> None:
    if config.model.lora.rank:
        trainable_parameters.add_lora(model, config.model.lora, config.model.train_layers)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("The model has no trainable parameters. Raise model.train_layers above 0.")


def _get_hidden_size(model: Any) -> int:
    return model.get_output_embeddings().in_features


def _check_vocabulary(model: Any, tokenizer: Any, name: str) -> None:
    size = model.get_input_embeddings().num_embeddings
    if tokenizer.vocab_size > size:
        raise InputError(
            f"The tokenizer has {tokenizer.vocab_size} tokens, but '{name}' has only "
            f"{size} embeddings. Set model.tokenizer to the model's tokenizer."
        )
    if not tokenizer("a").input_ids:
        raise InputError(f"'{name}' has no tokenizer files. Set model.tokenizer.")
