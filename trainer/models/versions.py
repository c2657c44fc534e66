"""Keeping a resume, fork or replay on the model files that its run was launched with.

A checkpoint holds only the weights that train, so other base weights would silently change the
policy, the reference and the reward.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from rollscope import InputError
from trainer.config import RunConfig, build_config
from trainer.models import tiny_model
from trainer.models.loader import get_adapter_base, get_hub_commit

_MODEL_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]
_WEIGHT_PATTERNS = ("*.safetensors", "*model*.bin")
_LOCAL_PREFIX = "files:"
_SAMPLE_COUNT, _SAMPLE_BYTES = 1024, 4096


def get_model_versions(config: RunConfig, pinned: RunConfig) -> dict[str, str]:
    """Return the version of each loaded model, by its name in `config`.

    `pinned` is the config that they were loaded with. A version is a hub commit, or a hash of the
    weight files in a local directory.
    """
    sources = {
        name: (source, pinned.model.revision if name == config.model.name else None)
        for name, source in zip(
            _get_model_names(config).values(), _get_model_names(pinned).values(), strict=True
        )
    }
    if base := get_adapter_base(pinned.model.name, pinned.model.revision):
        sources[base] = base, None
    versions = {name: _get_version(name, *source) for name, source in sources.items()}
    return {name: version for name, version in versions.items() if version}


def pin_models(config: RunConfig, launch: Mapping[str, Any]) -> RunConfig:
    """Return `config` with each model at its version in `launch`, or raise InputError."""
    recorded_versions, overrides = dict(launch.get("model_versions") or {}), dict[str, Any]()
    if commit := launch.get("model_commit"):
        recorded_versions[config.model.name] = commit
    for key, name in _get_model_names(config).items():
        if not (version := recorded_versions.get(name)):
            continue
        if version.startswith(_LOCAL_PREFIX):
            _require_version(name, version)
            continue
        directory = _fetch_commit(name, version)
        if name == config.model.name and key != "model.tokenizer":
            overrides["model.revision"] = version
        else:  # These have no revision setting.
            overrides[key] = directory
    pinned_config = build_config(config.to_dict(), overrides)
    if (
        base := get_adapter_base(pinned_config.model.name, pinned_config.model.revision)
    ) and base in recorded_versions:
        _require_version(base, recorded_versions[base])
    return pinned_config


def _get_model_names(config: RunConfig) -> dict[str, str]:
    names = {
        "model.tokenizer": config.model.tokenizer,
        "critic.model": config.critic.model if config.critic.kind == "separate" else None,
        "reward.model": config.reward.model if config.uses_classifier else None,
        "model.name": config.model.name,
    }
    return {key: name for key, name in names.items() if name and name != tiny_model.NAME}


def _get_version(name: str, source: str, revision: str | None) -> str | None:
    if Path(name).is_dir():
        return _hash_weight_files(Path(name))
    return Path(source).name if source != name else get_hub_commit(name, revision)


def _hash_weight_files(directory: Path) -> str | None:
    """Hash evenly spaced blocks of each file, since reading a large model whole takes minutes."""
    paths = sorted(path for pattern in _WEIGHT_PATTERNS for path in directory.glob(pattern))
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLE_COUNT)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return _LOCAL_PREFIX + digest.hexdigest()[:32] if paths else None


def _require_version(name: str, expected: str) -> None:
    if (version := _get_version(name, name, None)) not in (None, expected):
        raise InputError(
            f"The weights of '{name}' have changed since the run was launched, from {expected} to "
            f"{version}. Restore them, or start a new run."
        )


def _fetch_commit(name: str, commit: str) -> str:
    """Return the cache directory of a hub model at `commit`, downloading it if necessary."""
    try:
        is_cached = get_hub_commit(name, commit) == commit
        return str(
            snapshot_download(
                name, revision=commit, allow_patterns=_MODEL_FILES, local_files_only=is_cached
            )
        )
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        raise InputError(
            f"The run was launched with commit {commit} of '{name}', which is not cached and "
            f"cannot be downloaded ({type(error).__name__}). Other weights would change the run. "
            "Copy that commit into the Hugging Face cache, or connect to the hub."
        ) from error
