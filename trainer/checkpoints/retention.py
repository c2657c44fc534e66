"""Checkpoint retention, and the estimation of disk usage."""

import math
import shutil
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from trainer.checkpoints.manifest import describe_checkpoint
from trainer.config import ConfigNote, RunConfig
from trainer.config.operation_settings import CheckpointSettings
from trainer.config.sequence_lengths import estimate_max_rollout_tokens

_STORE_BYTES_PER_TOKEN = 30
_MIN_CHECKPOINTS = 3


def select_checkpoints_to_delete(
    steps: list[int],
    settings: CheckpointSettings,
    capacity: int,
    protected_steps: Container[int | None],
) -> list[int]:
    """Return the `steps` in excess of `settings.keep` or `settings.thin_to`, unless protected.

    `capacity`, the number of checkpoints that fit on the disk, lowers `thin_to`.
    """
    if settings.keep:
        surplus = steps[: -settings.keep]
    elif settings.thin_to:
        surplus = select_steps_to_thin(steps, min(settings.thin_to, capacity))
    else:
        surplus = []
    return [step for step in surplus if step not in protected_steps]


def select_steps_to_thin(steps: list[int], limit: int) -> list[int]:
    """Return the `steps` to remove so that `limit` remain, including the first and the last.

    Each removal leaves the smallest gap relative to its age, so recent checkpoints stay dense.
    """
    remaining_steps, removed_steps = list(steps), []

    def compute_removal_cost(index: int) -> float:
        return (remaining_steps[index + 1] - remaining_steps[index - 1]) / math.sqrt(
            remaining_steps[-1] - remaining_steps[index]
        )

    while len(remaining_steps) > max(limit, 2):
        removed_steps.append(
            remaining_steps.pop(min(range(1, len(remaining_steps) - 1), key=compute_removal_cost))
        )
    return removed_steps


def compute_disk_capacity(run: Path, saved: dict[int, Path]) -> int:
    """Return how many checkpoints fit on the disk, with space left for two more."""
    size = describe_checkpoint(saved[max(saved)], "").bytes
    return max(_MIN_CHECKPOINTS, len(saved) + shutil.disk_usage(run).free // max(size, 1) - 2)


@dataclass(frozen=True)
class DiskEstimate:
    total: int
    minimum: int
    """Bytes if the checkpoints are thinned to the minimum, as on a full disk."""
    text: str
    details: str


def estimate_disk_usage(
    config: RunConfig,
    steps: range,
    steps_per_epoch: int | None,
    checkpoint_bytes: int,
    spike_bytes: int,
) -> DiskEstimate:
    """Estimate the disk usage of the remaining `steps`, excluding time-based checkpoints."""
    settings = config.checkpoint
    periods = (settings.every_steps, (settings.every_epochs or 0) * (steps_per_epoch or 0))
    save_steps = {
        s for p in periods if p for s in range(math.ceil(steps.start / p) * p, steps.stop, p)
    }
    count = len(save_steps | {steps.stop - 1})
    # The new one is written before an old one is deleted.
    if limit := settings.keep or settings.thin_to:
        count = min(count, limit + 1)
    rollouts = len(steps) * config.batch.groups * config.batch.group_size
    store = rollouts * estimate_max_rollout_tokens(config) * _STORE_BYTES_PER_TOKEN
    total, details = count * checkpoint_bytes + store, []
    if spikes := config.gradients.compute_max_spikes(spike_bytes):
        total += min(spikes, len(steps)) * spike_bytes
        details.append(f"Gradient spikes may add up to {_format_bytes(spikes * spike_bytes)}.")
    if settings.every_seconds:
        retention_text = f", and up to about {limit} are kept" if limit else ""
        details.append(
            f"A checkpoint is also saved every {settings.every_seconds:g} s{retention_text}."
        )
    thinned_count = (
        max(0, count - _MIN_CHECKPOINTS - 1) if settings.thin_to and not settings.keep else 0
    )
    text = (
        f"Disk: {count} x {_format_bytes(checkpoint_bytes)} of checkpoints and about "
        f"{_format_bytes(store)} of rollouts"
    )
    return DiskEstimate(total, total - thinned_count * checkpoint_bytes, text, " ".join(details))


def format_disk_note(estimate: DiskEstimate, run: Path) -> ConfigNote:
    free = shutil.disk_usage(run).free
    text = f"{estimate.text}; {_format_bytes(free)} is free. {estimate.details}".strip()
    if estimate.minimum <= free:
        return ConfigNote("note", text)
    return ConfigNote(
        "warning", f"{text} That will not fit: set checkpoint.keep, or save less often."
    )


def _format_bytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
