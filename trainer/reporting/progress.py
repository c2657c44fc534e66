"""Progress on the console: a line per step, and on a terminal a bar under the lines."""

import os
import re
import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from rollscope.records import StepRecord
from rollscope.secrets import redact_text

_SIGNAL_LABELS = {
    "reward": "reward",
    "kl": "kl",
    "grad_norm": "grad",
    "response_length": "length",
    "passage_recall": "recall",
    "eval_reward": "eval reward",
    "eval_exact_match": "eval EM",
    "eval_passage_recall": "eval recall",
}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


class _PipeSafeConsole(Console):
    def on_broken_pipe(self) -> None:
        """Discard further output. Rich would exit, but training must continue."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class ProgressConsole:
    def __init__(self, start_step: int, total_steps: int) -> None:
        self._start_step, self._total_steps = start_step, total_steps
        self._console = _PipeSafeConsole(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
        self._bar = Progress(
            *columns,
            console=self._console,
            transient=True,
            auto_refresh=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=total_steps, completed=start_step)
        self._started = time.monotonic()
        self._bar.start()

    def print_status(self, text: str) -> None:
        self._console.print(_CONTROL_CHARACTERS.sub("?", redact_text(text)))

    def show_phase(self, phase: str) -> None:
        self._bar.update(self._task, description=phase, refresh=True)

    def show_step(self, record: StepRecord) -> None:
        fields = [f"step {record.step}/{self._total_steps}"]
        fields += [
            f"{label} {value:.3g}"
            for name, label in _SIGNAL_LABELS.items()
            if (value := record.signals.get(name)) is not None
        ]
        if completed_steps := record.step - self._start_step:
            seconds_per_step = (time.monotonic() - self._started) / completed_steps
            remaining_time = timedelta(
                seconds=round(seconds_per_step * (self._total_steps - record.step))
            )
            fields += [f"{record.signals['step_seconds']:.1f} s", f"ETA {remaining_time}"]
        else:
            self._started = time.monotonic()
        self._bar.update(self._task, completed=record.step)
        self.print_status("  ".join(fields) + ("  checkpoint" if record.checkpoint else ""))

    def close(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()
