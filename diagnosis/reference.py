"""A rule's entry in the reference, as Markdown."""

from dataclasses import fields

from diagnosis.limits import Limits
from diagnosis.rule import Rule
from diagnosis.thresholds import Thresholds


def describe(rule: Rule, thresholds: Thresholds | None = None) -> str:
    blocks = [rule.explanation.strip()]
    if rule.causes:
        rows = [
            f"| `{name}` | {meaning[0].upper()}{meaning[1:]} |"
            for name, meaning in rule.causes.items()
        ]
        blocks.append("\n".join(["| Cause | Meaning |", "| --- | --- |", *rows]))
    if rule.limits:
        blocks.append(format_threshold_table(rule.limits, thresholds))
    return "\n\n".join(blocks)


def format_threshold_table(section: type[Limits], thresholds: Thresholds | None = None) -> str:
    limits = (thresholds or Thresholds()).get_section(section)
    rows = [
        f"| `{section.section}.{f.name}` | {getattr(limits, f.name):g} | {f.metadata['meaning']} |"
        for f in fields(section)
    ]
    return "\n".join(["| Threshold | Value | Meaning |", "| --- | --- | --- |", *rows])
