"""A run's diagnosis as Markdown, to paste into a bug report."""

import re
from collections.abc import Sequence
from pathlib import Path

from diagnosis import Diagnosis, Finding
from diagnosis.analyses.slices import SliceReport
from rollscope_core.formatting import printable
from store import RunInfo
from store.read.queries import RunOverview
from trainer.config import flatten_config
from workbench.experiments.design import format_overrides
from workbench.experiments.verdicts import ExperimentVerdict, select_best_tested
from workbench.render import finding_text, slice_view
from workbench.render.formats import format_setting, get_rule_title

_SETTINGS = (
    *("model.name", "task.name", "sampling.backend", "batch.groups", "batch.group_size"),
    *("optimizer.name", "optimizer.lr", "kl.coef", "filter.strategy", "seed"),
)
_MAX_SLICES = 10
_LIBRARIES = ("rollscope", "torch", "transformers", "vllm")
# Matches a setting, with or without its value, or any name with an underscore.
_NAME = re.compile(r"([a-z][\w./]*=[\w+-]+(?:\.\d[\w+-]*)?|\b[a-z][a-z\d./]*_[\w./]*\w)", re.A)


def describe_status(info: RunInfo) -> str:
    """Return a sentence on the run's status, with its exit message if it failed or stopped."""
    exit_description = info.ending if info.status in ("failed", "stopped") else None
    verb = {"running": "is training, at", "killed": "was killed after"}.get(
        info.status, f"{info.status} at"
    )
    if info.source != "rollscope" and info.status == "finished":
        return f"The record of this {info.source} run ends at step {info.last_step}."
    return f"The run {verb} step {info.last_step}. {exit_description or ''}".strip()


def describe_source(info: RunInfo, outline: RunOverview) -> list[str]:
    """Return lines on the trainer, the source files, the metric mapping and any assumptions."""
    if info.source == "rollscope":
        return ["Trained by Rollscope."]
    if not (files := outline.source_files):
        return [f"Recorded from {info.source}."]
    names = ", ".join(f"{Path(file['path'] or '').name} ({file['format']})" for file in files)
    remaining = files[0]["file_count"] - len(files)
    lines = [
        f"Read as {info.source} from {names}{f' and {remaining:,} more' if remaining else ''}."
    ]
    if signals := outline.import_details.get("signals"):
        pairs = "; ".join(f"{signal} = {metric}" for signal, metric in signals.items())
        lines.append(f"Metric mapping: {pairs}.")
    return [*lines, *outline.import_details.get("notes", [])]


def render_markdown(
    info: RunInfo,
    outline: RunOverview,
    result: Diagnosis,
    verdicts: list[ExperimentVerdict],
    thresholds: Sequence[str] = (),
    slices: SliceReport | None = None,
) -> str:
    lines = [f"## {_escape_markdown(info.name)}", ""]
    introduction = slice_view.introduce_findings(slices) if slices else []
    for text in (*introduction, result.progress, result.headline, describe_status(info)):
        lines += [_escape_markdown(text), ""]
    if thresholds:
        lines += [f"Thresholds: {_format_code(' '.join(thresholds))}.", ""]
    for finding in result.problems:
        lines += _format_finding(finding, result.headline)
    lines += _format_slices(slices) if slices and slices.slices else []
    rules = dict.fromkeys(verdict.rule for verdict in verdicts)
    if arms := [arm for rule in rules for arm in select_best_tested(verdicts, rule).values()]:
        tested = (
            f"- {_format_code(format_overrides(a.overrides))}: {a.verdict}. "
            f"{_escape_markdown(a.reason)}"
            for a in arms
        )
        lines += ["### Tested", "", *tested, ""]
    if result.not_assessable:
        lines += [
            f"Skipped (missing data): {', '.join(s.rule for s in result.not_assessable)}.",
            "",
        ]
    lines += [
        "### Source",
        "",
        *(f"- {_escape_markdown(t)}" for t in describe_source(info, outline)),
        "",
    ]
    config, versions = flatten_config(info.config), outline.attempts[-1]["versions"]
    setup = [
        _format_code(f"{key}={format_setting(config[key])}") for key in _SETTINGS if key in config
    ]
    setup += [
        _escape_markdown(f"{name} {versions[name]}") for name in _LIBRARIES if name in versions
    ]
    return "\n".join([*lines, ", ".join(setup), ""])


def _format_slices(report: SliceReport) -> list[str]:
    lines = ["### Slices", "", _escape_markdown(" ".join(slice_view.summarize_report(report))), ""]
    for summary in report.slices[:_MAX_SLICES]:
        signal = summary.leading_signal
        trend = f": {slice_view.describe_trend(signal, summary.trends[signal])}" if signal else ""
        lines.append(f"- {_format_code(summary.slice)}, {summary.status}{_escape_markdown(trend)}.")
    return [*lines, ""]


def _format_finding(finding: Finding, headline: str) -> list[str]:
    labels = [finding.severity, f"from step {finding.onset_step}"]
    labels += [f"cause {finding.cause}"] if finding.cause else []
    labels += [f"caused by {finding.follows}"] if finding.follows else []
    summary = [] if finding.summary == headline else [finding.summary]
    evidence = finding_text.format_details(finding)
    points = [_escape_markdown(text) for text in summary + ([] if finding.follows else evidence)]
    points += [
        f"Suggested fix: {_escape_markdown(r.why)} {_format_code(format_overrides(r.overrides))}"
        for r in finding.remedies[:1]
    ]
    title = f"### {get_rule_title(finding.rule)} ({', '.join(labels)})"
    return [title, "", *(f"- {point.strip()}" for point in points), ""]


def _escape_markdown(text: str) -> str:
    """Escape Markdown and issue-tracker syntax in `text`, and format settings as code."""
    segments = _NAME.split(_collapse_whitespace(text))
    return "".join(
        f"`{segment}`" if index % 2 else re.sub(r"([\\`*_\[\]<>|~#&$@])", r"\\\1", segment)
        for index, segment in enumerate(segments)
    )


def _format_code(text: str) -> str:
    """Return `text` as inline code, with a fence longer than any backtick run in it."""
    text = _collapse_whitespace(text)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return text and (f"{fence} {text} {fence}" if "`" in text else f"`{text}`")


def _collapse_whitespace(text: str) -> str:
    return " ".join(printable(text).split())
