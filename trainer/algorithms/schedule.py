"""Learning rate schedules.

The learning rate is a function of the config and a counter. It is never read from a checkpoint, so
a fork's new learning rate always takes effect.
"""

import math

from trainer.config.update_settings import ScheduleSettings


def compute_lr_factor(schedule: ScheduleSettings, completed: int, run_length: int) -> float:
    """Return the fraction of the peak rate after `completed` of `run_length` steps or updates."""
    length = schedule.length or run_length
    warmup = schedule.warmup or math.floor(schedule.warmup_fraction * length)
    if completed < warmup:
        return schedule.warmup_from + (1 - schedule.warmup_from) * completed / warmup
    if schedule.name == "constant":
        return 1.0
    progress = min(1.0, (completed - warmup) / max(1, length - warmup))
    decay = 1 - progress if schedule.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return schedule.final_ratio + (1 - schedule.final_ratio) * decay
