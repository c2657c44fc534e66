"""Alerts and early stopping during training, for the trainer and `rollscope watch`."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import httpx

from diagnosis.diagnose import diagnose
from diagnosis.findings import SEVERITIES, Finding
from diagnosis.thresholds import Thresholds
from rollscope.records import Event
from store import Run

Action = Literal["none", "alert", "stop"]
AlertSink = Callable[[str, Finding], None]
"""Called with an alert's text and its finding."""
WEBHOOK_VARIABLE = "ROLLSCOPE_WEBHOOK"
"""The variable that holds the URL, which is a secret and so is not in the config."""
EVENT = "guard"
_WEBHOOK_TIMEOUT_SECONDS = 10
_STALL = ("stall", "critical")


@dataclass
class RunMonitor:
    """Acts once for each rule and severity, even across a resume.

    A stall is reported again after one.
    """

    run: Run
    actions: Mapping[str, Action]
    """By severity."""
    thresholds: Thresholds
    record: Callable[[Event], None]
    sinks: Mapping[str, AlertSink]
    owner: str
    """`trainer` or `watch`. Each sends its alerts separately, since their sinks differ."""

    def __post_init__(self) -> None:
        rows = self.run.rows("SELECT details FROM events WHERE kind = ?", [EVENT])
        details = (json.loads(row["details"] or "{}") for row in rows)
        previous_alerts = (payload for payload in details if payload.get("by") == self.owner)
        self._handled = {
            (*key, payload["action"])
            for payload in previous_alerts
            for key in [[payload["rule"], payload["severity"]], *payload.get("also", [])]
            if tuple(key) != _STALL
        }
        self.is_stalled = False
        """Whether the last check found the open step stalled."""

    def check_run(self) -> Finding | None:
        """Send alerts for new findings, and return the first that requires a stop, if any."""
        info, stop_for = self.run.info(), None
        result = diagnose(self.run, self.thresholds)
        self.is_stalled = any((f.rule, f.severity) == _STALL for f in result.problems)
        for finding in result.problems:
            action = self._select_action(finding)
            is_silent = action == "none" or (action == "alert" and finding.follows)
            alert_keys = {(finding.rule, finding.severity, act) for act in (action, "stop")}
            if is_silent or alert_keys & self._handled:
                continue
            # A stop also covers the consequences found so far.
            also = [
                [f.rule, f.severity] for f in result.get_consequences(finding) if action == "stop"
            ]
            self._handled |= {(*key, action) for key in [[finding.rule, finding.severity], *also]}
            text = f"{finding.severity}, {finding.rule}: {finding.summary}"
            text += " Stopping at a checkpoint." if action == "stop" else ""
            delivery_failures = self._send_alert(f"{info.name}: {text}", finding)
            payload = {"rule": finding.rule, "severity": finding.severity, "action": action}
            payload |= {"by": self.owner, "also": also}
            payload |= {
                "sent": [name for name in self.sinks if name not in delivery_failures],
                "failed": delivery_failures,
            }
            text += "".join(
                f" The {name} alert failed: {reason}." for name, reason in delivery_failures.items()
            )
            self.record(Event(EVENT, text, info.last_step, details=payload))
            stop_for = stop_for or (finding if action == "stop" else None)
        return stop_for

    def _select_action(self, finding: Finding) -> Action:
        """Return the strongest action configured for the severity of `finding` or a lower one."""
        lesser = SEVERITIES[: SEVERITIES.index(finding.severity) + 1]
        selected_actions = {self.actions.get(severity) for severity in lesser}
        return (
            "stop"
            if "stop" in selected_actions
            else "alert"
            if "alert" in selected_actions
            else "none"
        )

    def _send_alert(self, text: str, finding: Finding) -> dict[str, str]:
        delivery_failures = {}
        for name, sink in self.sinks.items():
            try:
                sink(text, finding)
            except httpx.HTTPStatusError as error:
                delivery_failures[name] = f"status {error.response.status_code}"
            except Exception as error:  # Only its type, since its message may contain the URL.
                delivery_failures[name] = type(error).__name__
        return delivery_failures


def create_webhook_sinks() -> dict[str, AlertSink]:
    """Return the webhook sink, if one is configured. Slack, Mattermost and Teams display `text`."""
    if not (url := os.environ.get(WEBHOOK_VARIABLE)):
        return {}

    def post_alert(text: str, finding: Finding) -> None:
        payload = {
            name: getattr(finding, name) for name in ("rule", "cause", "severity", "onset_step")
        }
        # Slack interprets <!channel> and links in angle brackets.
        escaped_text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        httpx.post(
            url, json={"text": escaped_text, **payload}, timeout=_WEBHOOK_TIMEOUT_SECONDS
        ).raise_for_status()

    return {"webhook": post_alert}
