"""Parsers of the styles in which trainers print a step's metrics."""

import re
from collections import deque
from typing import Any

from rollscope_core.readers.lines import Line
from workbench.importers import rows
from workbench.importers.console_blocks import BlockParser, TableParser
from workbench.importers.console_lines import KeyValueParser, parse_pairs
from workbench.importers.items import MAX_NAME, ImportedFile, ScalarRecord
from workbench.importers.number_parsing import NUMBER, WRAPPER, parse_printed_number

_VERL = re.compile(r"step: ?(\d{1,12}) - ")
_WANDB_LINE_LIMITS = range(4094, 4098)
"""W&B cuts the lines of its output.log at 4,096 characters."""
_TIME = re.compile(r"^\d{4}-\d\d-\d\d[T ][\d:.]{8,20}Z? ")
_GLUED = re.compile(r"(?<=\d)[A-DF-Z].*")
"""A progress bar's label, written right after the last value."""
_DICT = re.compile(r"""\{ ?['"]""")
_DICT_LABEL = re.compile(
    r"(?:step|rollout|perf|eval|iteration|iter)[ =]{1,2}(\d{1,12})\W{1,3}$", re.I
)
_ENTRY = re.compile(
    rf"""['"]([^'"]{{1,{MAX_NAME}}})['"]: ?(?:['"]|{WRAPPER})?({NUMBER})(/\d{{1,12}})?"""
    r"""(?:['"\])]|, [a-z_]{1,9}=[^()]{0,60}\)|(?=[,}]))"""
)
_TRAINER_KEYS = {"epoch", "learning_rate", "loss", "eval_loss", "train_runtime"}
_TABLE_STEP = re.compile(r"(?:Train step (\d{1,12})/\d+ done|\(global step (\d{1,12})\))")
_FALLBACK_BUFFER_SIZE = 16
"""Records in a fallback style that are buffered, in case a more specific style follows."""


class MetricFinder:
    """The first style found is the log's. Lines in any other style are counted as skipped."""

    def __init__(self, input_file: ImportedFile) -> None:
        self._input_file, self._is_known = input_file, input_file.options.mappings.is_known
        self._style: str | None = None
        self._rank: str | None = None
        self._buffered: dict[str, list[ScalarRecord]] = {}
        self._recent: deque[tuple[Any, str]] = deque(maxlen=8)
        self._table: dict[str, float] = {}
        self._table_step: int | None = None
        self._decimals: dict[str, int] = {}
        self._last_bar: object = None
        self._recorded_at: int | None = None
        self._has_epochs = False
        self._blocks = BlockParser(input_file)
        self._rows = TableParser(input_file)
        self._lines = KeyValueParser(input_file)

    def feed_line(
        self,
        line: Line,
        text: str,
        origin: tuple[str | None, str | None],
        bar: int | None,
        on_bar: bool,
    ) -> list[ScalarRecord] | None:
        """Return the records that `text` completes, or None if it has no metrics.

        `origin` is its process and rank.
        """
        location = f"line {line.number}"
        style, record = self._parse_line(line, text, bar, on_bar)
        if record is None and self._style in (None, "block", "rows"):
            style, record = "rows", self._rows.feed_line(text)
            if record is None:
                style, record = "block", self._blocks.feed_line(text, origin[0])
        if record is None or not record.values:
            return None
        self._rank = self._rank or origin[1]
        if origin[1] not in (None, self._rank) or self._is_duplicate(record, text, origin[0], bar):
            self._input_file.report_skipped("records that another rank repeats", location)
            return []
        if style in ("pairs", "postfix", "block") and self._style is None:
            self._buffered.setdefault(style, []).append(record)
            return (
                self._release_buffered()
                if len(self._buffered[style]) >= _FALLBACK_BUFFER_SIZE
                else []
            )
        self._style, self._buffered = self._style or style, {}
        if style != self._style:
            self._input_file.report_skipped(
                "lines in a different style from the log's metrics", location
            )
            return []
        if record.step is None and bar is not None:
            self._track_progress_bar(bar, training="loss" in record.values)
        return [record]

    def _track_progress_bar(self, bar: int, *, training: bool) -> None:
        input_file = self._input_file
        input_file.first_step = input_file.first_step or bar
        # In a buffered log all progress bars precede the records, so they carry no information.
        if bar != input_file.first_step:
            span = f"{input_file.first_step} at the first record and {bar} at the last"
            input_file.notes["bar"] = f"The progress bar was at {span}."
        if training:
            if self._recorded_at is not None:
                step_delta = bar - self._recorded_at
                input_file.stride = step_delta if input_file.stride in (None, step_delta) else 0
            self._recorded_at = bar

    def flush_records(self) -> list[ScalarRecord]:
        if self._style in (None, "block") and (block := self._blocks.close()):
            self._buffered.setdefault("block", []).append(block)
        return self._release_buffered()

    def _release_buffered(self) -> list[ScalarRecord]:
        if not self._buffered:
            return []
        self._style = max(self._buffered, key=lambda style: len(self._buffered[style]))
        buffered_items, self._buffered = self._buffered[self._style], {}
        return buffered_items

    def _parse_line(
        self, line: Line, text: str, bar: int | None, on_bar: bool
    ) -> tuple[str, ScalarRecord | None]:
        if "step:" in text and (start := _VERL.search(text)):
            return "verl", ScalarRecord(int(start[1]), self._parse_verl(line, text[start.end() :]))
        if "{" in text and (start := _DICT.search(text)):
            record = self._parse_dictionary(line, text, start.start())
            return "counted" if record and record.step is None else "numbered", record
        if "\u2502" in text or "\u2558" in text or " step " in text:
            record = self._parse_table_row(text)
            if record or "\u2502" in text:
                return "table", record
        if "losses/" in text or "Evaluation #" in text:
            return "trlx", self._parse_trlx(text, bar, on_bar)
        if on_bar and "act_lr=" in text and "100%" in text:
            return "postfix", ScalarRecord(None, parse_pairs(text))
        if ("=" in text or ":" in text or "|" in text or "tep " in text) and not on_bar:
            return "pairs", self._lines.parse_line(text, self._style == "pairs")
        return "", None

    def _parse_verl(self, line: Line, text: str) -> dict[str, float]:
        *entries, last = text.split(" - ")
        name, _, value = last.partition(":")
        decimals = len(value.strip().partition(".")[2])
        # An unterminated last value is complete if it has as many decimals as in the previous line.
        is_complete = line.ended or decimals >= min(self._decimals.get(name, 3), 9) or ")" in value
        self._decimals = {name: decimals}
        is_truncated = any(
            size in _WANDB_LINE_LIMITS for size in (len(line.text), len(_TIME.sub("", line.text)))
        )
        if is_complete and value and not is_truncated:
            entries.append(last)
        else:
            self._input_file.report_skipped("the ends of truncated lines", f"line {line.number}")
        values = {}
        for pair in entries:
            name, _, value = pair.partition(":")
            try:
                values[name] = float(value)
            except ValueError:
                if parse_printed_number(value) is None:  # The name may contain a colon.
                    name, _, value = _GLUED.sub("", pair).rpartition(":")
                if (parsed := parse_printed_number(value)) is not None:
                    values[name] = parsed
                else:
                    self._input_file.report_skipped("non-numeric values", f"line {line.number}")
        has_valid_names = max(map(len, values), default=0) <= MAX_NAME
        # A model's "step:1 - add them: 5" has no such names.
        named_values = (
            any("/" in name or self._is_known(name) for name in values)
            if has_valid_names
            else False
        )
        if has_valid_names and not named_values and len(values) > 1:
            self._input_file.unknown_names = self._input_file.unknown_names or list(values)
        return values if named_values else {}

    def _parse_dictionary(self, line: Line, text: str, start: int) -> ScalarRecord | None:
        body = text[start:]
        if "'log_history'" in body or '"log_history"' in body:
            return None
        entries = _ENTRY.findall(body)
        keys = body.count("':") + body.count('":')
        if 2 * len(entries) < keys or body.count("{") > 2:
            return None  # A config, or a sample with its score.
        values = {name: float(value) for name, value, _ in entries}
        label = _DICT_LABEL.search(text[max(0, start - 40) : start])
        step = int(label[1]) if label else rows.get_record_step(values)
        known_count = sum(map(self._is_known, values))
        trainer = not _TRAINER_KEYS.isdisjoint(values) and (
            "epoch" in values or (known_count > 1 and (len(entries) >= keys or "}" not in body))
        )
        has_slashed_names = label and any("/" in name for name in values)
        if not (trainer or has_slashed_names or known_count >= (3 if step is None else 1)):
            if step is not None:
                names = [name for name in values if not rows.is_step_name(name)]
                self._input_file.unknown_names = self._input_file.unknown_names or names
            return None
        if "}" not in body:
            self._input_file.report_skipped("the ends of truncated lines", f"line {line.number}")
        elif step is None and self._has_epochs and "epoch" not in values:
            # transformers' Trainer puts the epoch in every record, so something else printed it.
            self._input_file.report_skipped(
                "dictionaries that are not the trainer's", f"line {line.number}"
            )
            return None
        self._has_epochs |= "epoch" in values and "learning_rate" in values
        for name in ("step", "global_step", "global_step/max_steps"):
            values.pop(name, None)
        return ScalarRecord(step, values)

    def _parse_table_row(self, text: str) -> ScalarRecord | None:
        """AReaL announces the step, then draws names and values in alternate columns."""
        if step_match := _TABLE_STEP.search(text):
            self._table_step = int(step_match[1] or step_match[2])
        cells = [cell.strip() for cell in text.split("\u2502")[1:-1]]
        for name, value in zip(cells[::2], cells[1::2], strict=False):
            parsed = (
                parse_printed_number(value)
                if " " not in name and 0 < len(name) <= MAX_NAME
                else None
            )
            if (
                parsed is not None
                and parse_printed_number(name) is None
                and len(self._table) < 10_000
            ):
                self._table[name] = parsed
        if "\u2558" not in text:
            return None
        values, self._table = self._table, {}
        return (
            ScalarRecord(self._table_step, values) if any("/" in name for name in values) else None
        )

    def _parse_trlx(self, text: str, bar: int | None, on_bar: bool) -> ScalarRecord | None:
        """Parse trlX's progress bar, which shows a step's losses twice: at the previous count and
        at its own.
        """
        if "Evaluation #" in text:
            return ScalarRecord(bar or 0, parse_pairs(text))
        if not on_bar or not bar or bar == self._last_bar:
            return None
        self._last_bar = bar
        return ScalarRecord(
            bar, {k: v for k, v in parse_pairs(text).items() if k.startswith("loss")}
        )

    def _is_duplicate(
        self, record: ScalarRecord, text: str, stream: str | None, bar: int | None
    ) -> bool:
        """Return whether `record` repeats another node's.

        Equal records of one process are not duplicates.
        """
        if record.step is not None:
            return False
        content = repr(record.values)
        redrawn, has_progress_bar = "act_lr=" in text, "bar" in self._input_file.notes
        is_duplicate = any(
            content == previous_values
            and (redrawn or other != stream or (has_progress_bar and at == bar))
            for (other, at), previous_values in self._recent
        )
        self._recent.append(((stream, bar), content))
        return is_duplicate
