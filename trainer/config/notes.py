"""Notes and warnings produced while resolving a config."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trainer.config.schema import RunConfig

_DATA_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".gz")


@dataclass(frozen=True)
class ConfigNote:
    kind: Literal["mapped", "not applied", "differs", "missing", "warning", "note"]
    text: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


@dataclass(frozen=True)
class ResolvedConfig:
    """A valid config. A `missing` note passes `--check`, but training cannot start with it."""

    config: RunConfig
    notes: list[ConfigNote] = field(default_factory=list)
    name: str = "run"
    """Stem of the default run directory."""
    is_external: bool = False
    """Whether it comes from another framework's file, whose paths may be another machine's."""


def find_missing_files(config: RunConfig) -> list[ConfigNote]:
    """Return notes for missing local paths. Possible hub names are checked only on loading."""
    paths = {
        config.get_dataset_key(name, f"data.{field}"): getattr(dataset_config.data, field)
        for name, dataset_config in config.dataset_configs.items()
        for field in ("path", "eval_path")
    }
    paths |= {"model.name": config.model.name, "model.tokenizer": config.model.tokenizer}
    if config.uses_search and not config.retrieval.url:
        paths |= {
            "retrieval.corpus": config.retrieval.corpus,
            "retrieval.index": config.retrieval.index,
        }
    return [
        ConfigNote("missing", f"{key}={path} does not exist.")
        for key, path in paths.items()
        if path and _is_local_path(path) and not Path(path).expanduser().exists()
    ]


def _is_local_path(name: str) -> bool:
    return name.lower().endswith(_DATA_SUFFIXES) or name.startswith(("/", "./", "../", "~"))
