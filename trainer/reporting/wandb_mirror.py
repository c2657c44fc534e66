"""Mirroring the `metrics` table to Weights & Biases."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from diagnosis.monitor import AlertSink
from rollscope.records import StepRecord
from rollscope.secrets import redact_tree
from trainer.config import RunConfig


class WandbMirror:
    """The store has every number, so a failure here is a warning and never stops training."""

    def __init__(
        self, config: RunConfig, run: Path, run_id: str, attempt: int, warn: Callable[[str], None]
    ) -> None:
        self._warn, self._run = warn, None
        if config.wandb.mode != "disabled":
            self._call_or_disable(lambda: self._start_run(config, run, run_id, attempt))

    def log_step(self, record: StepRecord) -> None:
        if run := self._run:
            self._call_or_disable(
                lambda: run.log(dict(record.metrics), step=record.step, commit=True)
            )

    def get_alert_sinks(self) -> dict[str, AlertSink]:
        """Return the alert sinks, by name."""
        if not (run := self._run):
            return {}
        levels = {"critical": "ERROR", "warning": "WARN"}
        return {
            "W&B": lambda text, finding: run.alert(finding.rule, text, levels[finding.severity])
        }

    def close(self, failed: bool) -> None:
        if run := self._run:
            self._call_or_disable(lambda: run.finish(exit_code=int(failed)))

    def _start_run(self, config: RunConfig, run: Path, run_id: str, attempt: int) -> None:
        """Start one W&B run per attempt, in one group, since W&B steps cannot decrease."""
        import wandb

        self._run = wandb.init(
            mode=config.wandb.mode,
            project=config.wandb.project,
            entity=config.wandb.entity,
            name=config.wandb.name or run.name,
            id=f"{run_id}-{attempt}",
            group=run_id,
            dir=run,
            config=redact_tree(config.to_dict()),
            settings=wandb.Settings(console="off", quiet=True, login_timeout=30),
        )

    def _call_or_disable(self, action: Callable[[], Any]) -> None:
        try:
            action()
        except Exception as error:
            self._run = None
            self._warn(
                f"W&B logging is off ({type(error).__name__}: {error}). Run `wandb login`, or set "
                "wandb.mode=offline. The store still records everything."
            )
