"""A file queue that carries metrics from slime's processes to the one that records."""

import contextlib
import json
import math
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from rollscope.atomic_write import write_atomically

UPDATE_STEP = "train/step"


class MetricFileQueue:
    """slime indexes `train/*` by update.

    The queue merges a batch's updates into its rollout step.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending: dict[tuple[int, str], list[float]] = defaultdict(list)

    def put_metrics(self, args: Any, metrics: dict[str, Any], step_key: str) -> None:
        step, is_complete = metrics[step_key], True
        rollouts = args.rollout_batch_size * args.n_samples_per_prompt
        if step_key == UPDATE_STEP:
            updates = rollouts // args.global_batch_size
            step, is_complete = step // updates, step % updates == updates - 1
        elif getattr(args, "wandb_always_use_train_step", False):
            step = math.ceil(step * args.global_batch_size / rollouts)
        self._path.mkdir(exist_ok=True)
        path = self._path / f"{time.time_ns()}-{os.getpid()}.json"
        with write_atomically(path, durable=False) as temporary:
            temporary.write_text(json.dumps([step, is_complete, metrics], default=_as_number))

    def pop_metrics(self, include_partial: bool) -> dict[int, dict[str, float]]:
        """Return queued metrics by step.

        Unless `include_partial`, a batch waits for its last update.
        """
        ready: list[tuple[int, str]] = []
        for file in sorted(self._path.glob("*.json")):
            step, is_complete, metrics = json.loads(file.read_bytes())
            file.unlink()
            for name, value in metrics.items():
                if isinstance(value, int | float):
                    self._pending[step, name].append(value)
                    ready += [(step, name)] if is_complete else []
        steps: dict[int, dict[str, float]] = defaultdict(dict)
        for step, name in dict.fromkeys(self._pending if include_partial else ready):
            steps[step][name] = combine_updates(name, self._pending.pop((step, name)))
        return steps


def combine_updates(name: str, values: list[float]) -> float:
    """Reduce `values` like the native trainer: max gradient norm, last learning rate, else mean."""
    if not name.startswith("train/"):
        return values[0]
    if name.endswith("grad_norm"):
        return math.nan if any(map(math.isnan, values)) else max(values)
    return values[-1] if name == UPDATE_STEP or "lr-pg_" in name else sum(values) / len(values)


def _as_number(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        return float(value)
    return None
