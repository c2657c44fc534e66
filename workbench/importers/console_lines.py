"""A parser of the lines that custom training loops print: a step counter, then names and values."""

import re

from rollscope.metric_mapping import name_inference
from workbench.importers import rows
from workbench.importers.items import MAX_NAME, ImportedFile, ScalarRecord
from workbench.importers.number_parsing import NUMBER, WRAPPER

_PAIR = re.compile(
    rf"(?<![\w/@.-])([A-Za-z][\w/@.-]{{0,{MAX_NAME}}})(?:=|: ?){WRAPPER}?({NUMBER})(?![\w.:])"
)
_PHRASE = re.compile(
    rf"\W{{0,9}}([A-Za-z][\w/@.-]{{0,60}}(?: [A-Za-z][\w/@.-]{{0,30}}){{0,3}})(?: ?[=:] *| +)"
    rf"{WRAPPER}?({NUMBER})(%?)(?![\d.:]|\w{{3}})[^=:]*"
)
_SPACED = re.compile(rf"(?:/\d+)?\W{{0,2}}((?: +[A-Za-z][\w/@.-]{{0,60}} +{NUMBER})+)\s*")
_STEP_PATTERNS = (
    re.compile(r"\b(?:global[_ ]step|step|iteration|iter)[ =:#\[]{1,6}(\d{1,12})\b", re.I),
    re.compile(r"^.{0,120}?(?<![\w/])[(\[] ?(\d{1,12}) ?/ ?\d{2,12}[)\]](?![(\[]\d)"),
    re.compile(r"\b(?:update|episode|batch)[ =:#\[]{1,3}(\d{1,12})\b", re.I),
    re.compile(r"\bepoch[ =:#\[]{1,3}(\d{1,12})\b", re.I),
)
"""Patterns of step counters, most reliable first."""
_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?!,?\d)")
_EVALUATION = re.compile(r"\b(?:eval|valid)", re.I)
_MAX_LINE_LENGTH = 4000


class KeyValueParser:
    def __init__(self, input_file: ImportedFile) -> None:
        self._input_file, self._is_known = input_file, input_file.options.mappings.is_known
        self._epoch = self._count = self._step_offset = 0
        self._step: int | None = None

    def parse_line(self, text: str, is_format_detected: bool) -> ScalarRecord | None:
        """Parse `text`. If `is_format_detected`, one known metric name is enough."""
        if "," in text:
            text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
        step_match = next(filter(None, (pattern.search(text) for pattern in _STEP_PATTERNS)), None)
        if step_match is None:
            is_evaluation = self._step is not None and _EVALUATION.search(text, 0, 60)
            return (
                self._build_evaluation(self._step, _parse_values(text) or parse_pairs(text))
                if is_evaluation
                else None
            )
        values = _parse_values(text[step_match.end() :]) or parse_pairs(text)
        values = {name: value for name, value in values.items() if not rows.is_step_name(name)}
        if _EVALUATION.search(text, 0, step_match.end() + 12):
            counts_epochs = step_match.re is _STEP_PATTERNS[-1] and self._epoch
            step = self._step if counts_epochs else self._step_offset + int(step_match[1])
            return self._build_evaluation(step, values)
        known_count = sum(map(self._is_known, values))
        if self._input_file.options.mappings.is_user_mapped(values) or (
            known_count
            and (
                known_count >= min(2, len(values))
                or is_format_detected
                or "reward" in name_inference.infer_signals(values)
            )
        ):
            return ScalarRecord(self._compute_global_step(text, step_match), values)
        self._input_file.unknown_names = self._input_file.unknown_names or list(values)
        return None

    def _build_evaluation(self, step: int | None, values: dict[str, float]) -> ScalarRecord | None:
        eval_metrics = {
            name if _EVALUATION.match(name) else f"eval/{name}": v for name, v in values.items()
        }
        return (
            ScalarRecord(step, eval_metrics)
            if step is not None and name_inference.infer_signals(eval_metrics)
            else None
        )

    def _compute_global_step(self, text: str, step_match: re.Match[str]) -> int:
        """Return the global step. A counter that resets in a later epoch is not a restart."""
        epoch = (
            None
            if step_match.re is _STEP_PATTERNS[-1]
            else _STEP_PATTERNS[-1].search(text, 0, step_match.end())
        )
        number, epoch_number = int(step_match[1]), int(epoch[1]) if epoch else 0
        if epoch_number > self._epoch and self._step is not None and number <= self._count:
            self._step_offset = self._step + (number == 0)
        elif epoch_number < self._epoch and epoch:
            self._step_offset = 0
        self._epoch, self._count = epoch_number or self._epoch, number
        self._step = self._step_offset + number
        return self._step


def parse_pairs(text: str) -> dict[str, float]:
    return {name: float(value) for name, value in _PAIR.findall(text)}


def _parse_values(text: str) -> dict[str, float]:
    """Parse text such as `reward 0.5 kl 0.1`, `Avg Reward: 0.5 | KL 1.2` or `reward=0.5 kl=0.1`."""
    text = text[:_MAX_LINE_LENGTH]
    if spaced_match := _SPACED.fullmatch(text):
        cells = spaced_match[1].split()
        return dict(zip(cells[::2], map(float, cells[1::2]), strict=True))
    fields = re.split(r"\||, |; | - |\t|  +(?=[A-Za-z])", text)
    matches = filter(None, map(_PHRASE.fullmatch, fields))
    phrases = {match[1]: float(match[2]) / (100 if match[3] else 1) for match in matches}
    return phrases if len(phrases) >= len(parse_pairs(text)) else {}
