"""The diagnosis of labeled public logs, compared with rldoctor on the same files.

python -m benchmarks.logs DIRECTORY (with a manifest.json)
"""

import contextlib
import importlib
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

from benchmarks import rldoctor_baseline, tables
from diagnosis import diagnose
from rollscope import InputError
from store import Run
from workbench.cli.import_command import open_run_or_log

Entry = dict[str, Any]
# rldoctor's detectors for each fault. A finding of any of them counts as a detection.
_PEER_DETECTORS = {
    "negative-kl": {"kl_drift"},
    "kl-runaway": {"kl_drift"},
    "starvation": {"advantage_collapse"},
    "gradient-blowup": {"gradient_pathology"},
    "non-finite": {"gradient_pathology"},
    "entropy-collapse": {"entropy_collapse"},
    "length-drift": {"length_pathology"},
    "reward-collapse": {"plateau", "reward_hacking", "reward_composition"},
    "no-learning": {"plateau"},
    "overfitting": {"reward_hacking"},
    "reward-component": {"reward_composition", "reward_hacking"},
    "loss-spike": {"gradient_pathology", "kl_drift"},
    "no-update": {"gradient_pathology"},
    "entropy-explosion": {"entropy_collapse"},
}


def read_manifest(directory: Path) -> list[Entry]:
    return json.loads((directory / "manifest.json").read_text())


def find_wrong_values(run: Run, entry: Entry) -> list[Any]:
    """Return the manifest's spot checks, and its step count, that `run` does not match."""
    wrong = [] if len(run.rows("FROM steps")) == entry["steps"] else ["steps"]
    for check in entry["values"]:
        step = check["step"] if "step" in check else check["index"] + 1
        query = "SELECT value FROM metrics WHERE step = ? AND name = ?"
        if run.rows(query, [step, check["name"]]) != [{"value": check["value"]}]:
            wrong.append(check)
    return wrong


def _run_peer(path: Path, run: Run | None) -> list[str] | None:
    """Return rldoctor's alarms, most severe first.

    It gets parsed metrics if it cannot read `path`.
    """
    peer: Any = importlib.import_module("rl_doctor")
    with tempfile.TemporaryDirectory() as temporary_directory:
        events = "tfevents" in path.name and shutil.copy(path, temporary_directory)
        try:
            peer_run = peer.load_run(temporary_directory if events else str(path))
        except (ValueError, OSError):
            query = "SELECT step, map(list(name), list(value)) AS m FROM metrics GROUP BY 1"
            steps = sorted(run.rows(query), key=itemgetter("step")) if run else []
            try:
                peer_run = peer.run_from_records(
                    [row["m"] | {"step": row["step"]} for row in steps]
                )
            except ValueError:
                return None
    findings = sorted(peer.diagnose(peer_run).findings, key=lambda f: -f.severity)
    return [f.detector for f in findings if f.severity >= peer.Severity.WARNING]


def score_entry(
    entry: Entry, alarms: list[str] | None, names: Callable[[str], set[str]] = lambda rule: {rule}
) -> list[tuple[str, bool]]:
    """Return (criterion, is_met) pairs.

    `alarms` is None without a verdict, and `names` maps a fault to its detectors.
    """
    if entry["label"] not in ("healthy", "failing") or entry.get("disputed"):
        return []
    raised_alarms = alarms or []
    scores = [("Labeled runs with a verdict", alarms is not None)]
    scores += [(f"{entry['label'].title()} runs warned of", bool(raised_alarms))]
    if first := entry.get("first"):
        scores.append(("Main problem leads", bool(names(first) & {*raised_alarms[:1]})))
    detections = (bool(names(failure["rule"]) & {*raised_alarms}) for failure in entry["failures"])
    return scores + [("Failures found", is_detected) for is_detected in detections]


def list_alarms(run: Run) -> list[str] | None:
    result = diagnose(run)
    return [f.rule for f in result.problems] if result.problems or result.has_judged else None


def main() -> None:
    directory, has_baseline = Path(sys.argv[1]), rldoctor_baseline.is_installed()
    results: dict[str, list[tuple[bool, bool]]] = defaultdict(list)
    for entry in read_manifest(directory):
        path = directory / entry["file"]
        with contextlib.ExitStack() as stack:
            try:
                run = stack.enter_context(open_run_or_log([path]))
            except InputError:
                run = None
            rollscope_alarms = list_alarms(run) if run else None
            peer_alarms = _run_peer(path, run) if has_baseline else None
        print(
            f"{entry['file']} ({entry['label']}): {rollscope_alarms}; rldoctor: {peer_alarms}",
            flush=True,
        )
        peer_scores = score_entry(entry, peer_alarms, lambda rule: _PEER_DETECTORS.get(rule, set()))
        for (title, rollscope_score), (_, peer_score) in zip(
            score_entry(entry, rollscope_alarms), peer_scores, strict=True
        ):
            results[title].append((rollscope_score, peer_score))
    tables.print_header("", "Of", "Rollscope", "rldoctor")
    for title, pairs in results.items():
        rollscope_score, peer_score = map(sum, zip(*pairs, strict=True))
        tables.print_row(
            title, len(pairs), rollscope_score, peer_score if has_baseline else "not installed"
        )


if __name__ == "__main__":
    main()
