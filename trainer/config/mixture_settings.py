"""Settings of one dataset in a mixture."""

from typing import Annotated, Any

from pydantic import Field, JsonValue

from trainer.config.fields import ConfigSection, NonNegative
from trainer.config.rollout_settings import DataSettings, TaskSettings

DatasetName = Annotated[str, Field(pattern=r"^[\w/-]{1,80}$")]
OVERRIDABLE_KEYS = (
    *(f"task.{name}" for name in TaskSettings.model_fields),
    *(f"data.{name}" for name in DataSettings.model_fields if name != "epochs"),
    *(f"reward.{name}" for name in ("function", "concurrency", "timeout_seconds")),
    *("reward.label", "reward.output", "eval.reward", "eval.prompts"),
)
"""The settings that a dataset may have its own value for."""


class MixtureEntry(ConfigSection):
    weight: NonNegative = 1.0
    """Relative frequency of the dataset's prompts. With 0, it is used only for validation."""
    task: dict[str, JsonValue] = Field(default_factory=dict)
    data: dict[str, JsonValue] = Field(default_factory=dict)
    reward: dict[str, JsonValue] = Field(default_factory=dict)
    eval: dict[str, JsonValue] = Field(default_factory=dict)

    def apply_to(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the run's nested `settings` with this dataset's overrides, and no mixture."""
        merged = settings | {"mixture": {}}
        # These belong to the run-wide task or reward, which the dataset replaces.
        if self.task.get("name", settings["task"]["name"]) != settings["task"]["name"]:
            merged["task"] = merged["task"] | {"options": {}}
        if self.reward.get("function"):
            merged["eval"] = merged["eval"] | {"reward": None}
        for section in ("task", "data", "reward", "eval"):
            merged[section] = merged[section] | getattr(self, section)
        return merged

    def overrides(self, key: str) -> bool:
        section, _, name = key.partition(".")
        return name in getattr(self, section, ())
