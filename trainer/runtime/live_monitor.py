"""Diagnosis during training. An error in the monitor does not stop the run."""

import threading
from collections.abc import Callable
from pathlib import Path

from diagnosis import Thresholds
from diagnosis.monitor import Action, AlertSink, RunMonitor, create_webhook_sinks
from rollscope.errors import StoreBusyError
from rollscope.records import Event
from store import Run
from trainer.config.operation_settings import GuardSettings
from trainer.runtime.stop_signals import StopRequest


class LiveMonitor:
    """Checks by step, and by time on its own thread, so that it also detects a hung step."""

    def __init__(
        self,
        settings: GuardSettings,
        run: Path,
        record: Callable[[Event], None],
        sinks: dict[str, AlertSink],
    ) -> None:
        self._settings, self._run, self._record = settings, run, record
        self._sinks = sinks | create_webhook_sinks()
        self._guard: RunMonitor | None = None
        self._actions: dict[str, Action] = {
            "warning": settings.on_warning,
            "critical": settings.on_critical,
        }
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._disabled = (settings.on_warning, settings.on_critical) == ("none", "none")
        self._stop: StopRequest | None = None
        self.on_hang: Callable[[StopRequest | None], None] = lambda _: None
        self._thread = threading.Thread(target=self._check_periodically, daemon=True)
        self._thread.start()

    def check_after_step(self, step: int) -> StopRequest | None:
        if self._settings.every_steps and step % self._settings.every_steps == 0:
            self._run_check()
        return self._stop

    def check_after_last_step(self) -> None:
        """Run a final check, which only alerts, since the run may end between two checks."""
        self._actions = {k: "alert" if v == "stop" else v for k, v in self._actions.items()}
        self._run_check()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _check_periodically(self) -> None:
        while not self._closing.wait(self._settings.every_seconds):
            self._run_check()

    def _run_check(self) -> None:
        with self._lock:
            try:
                if self._disabled:
                    return
                self._guard = self._guard or RunMonitor(
                    Run(self._run),
                    self._actions,
                    Thresholds.parse(self._settings.thresholds),
                    self._record,
                    self._sinks,
                    "trainer",
                )
                self._guard.actions = self._actions
                if finding := self._guard.check_run():
                    self._stop = StopRequest(
                        "guard", f"Early stopping on {finding.rule}. {finding.summary}"
                    )
                if self._guard.is_stalled and threading.current_thread() is self._thread:
                    self.on_hang(self._stop)
            except StoreBusyError:
                return
            except Exception as error:
                self._disabled = True
                text = f"Live monitoring is disabled after {type(error).__name__}: {error}"
                self._record(Event("warning", text))
