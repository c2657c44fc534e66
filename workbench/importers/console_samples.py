"""A parser of the few responses that slime and many notebooks print in each step."""

import ast
import contextlib
import re
from collections.abc import Iterator
from typing import Any

from workbench.importers.items import ImportedFile, ImportedRollout
from workbench.importers.number_parsing import NUMBER

_SLIME = re.compile(
    r"(?:First rollout sample|Finish rollout): (\[.*\]), "
    rf"label: (.{{0,200}}), reward: ({NUMBER})\s*$"
)
_ASSISTANT = re.compile(r"(?s)(.*(?:assistant|model)(?:<\|end_header_id\|>)?\n+)(.*)")
_QUESTION = re.compile(r"[-*=]{10,} ?Question:\s*")
_SECTIONS = {"Answer:": "answer", "Response:": "response", "Extracted:": "extracted"}
_MAX_LINES, _MAX_BUFFERED = 2000, 20_000


class PrintedResponseParser:
    """A printed response has no step, so it is assigned to the next step with printed metrics."""

    def __init__(self, input_file: ImportedFile) -> None:
        self._input_file, self._steps, self._has_assigned = input_file, list[int](), False
        self._buffered: list[tuple[dict[str, Any], str]] = []
        self._lines: dict[str, list[str]] = {}

    def feed_line(self, text: str, location: str) -> None:
        if "Question:" in text and _QUESTION.fullmatch(text):
            self._end_sample(location)
            self._lines = {"prompt": []}
        elif self._lines and text.strip() in _SECTIONS:
            self._lines[_SECTIONS[text.strip()]] = []
        elif self._lines:
            if len(section := next(reversed(self._lines.values()))) < _MAX_LINES:
                section.append(text)
        elif ", label: " in text and (match := _SLIME.search(text)):
            self._parse_slime(match, location)

    def assign_to_step(self, step: int | None) -> Iterator[ImportedRollout]:
        """Yield the buffered responses as those of `step`.

        Steps without a number are counted from 1.
        """
        step = len(self._steps) + 1 if step is None else step
        self._steps += [step] if self._steps[-1:] != [step] else []
        self._end_sample(f"step {step}")
        self._has_assigned |= bool(self._buffered)
        yield from self._release_samples([step] * len(self._buffered))

    def assign_remaining(self) -> Iterator[ImportedRollout]:
        """Spread unassigned responses evenly over steps, as a notebook prints its table first."""
        if self._has_assigned or self._input_file.growing or not self._steps:
            return
        self._end_sample("the end")
        count, steps = len(self._buffered), self._steps
        yield from self._release_samples([steps[i * len(steps) // count] for i in range(count)])

    def _parse_slime(self, match: re.Match[str], location: str) -> None:
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            if assistant_match := _ASSISTANT.fullmatch(
                "".join(map(str, ast.literal_eval(match[1])))
            ):
                answer = None if match[2] == "None" else match[2]
                texts = {
                    "prompt": assistant_match[1],
                    "response": assistant_match[2],
                    "answer": answer,
                }
                self._buffer_sample(texts | {"reward": float(match[3])}, location)

    def _end_sample(self, location: str) -> None:
        texts, self._lines = {k: "\n".join(v).strip() for k, v in self._lines.items()}, {}
        texts.pop("extracted", None)
        if "response" in texts:
            self._buffer_sample(dict(texts), location)

    def _buffer_sample(self, rollout: dict[str, Any], location: str) -> None:
        if len(self._buffered) < _MAX_BUFFERED:
            self._buffered.append((rollout, location))

    def _release_samples(self, steps: list[int]) -> Iterator[ImportedRollout]:
        buffered_samples, self._buffered = self._buffered, []
        for step, (rollout, location) in zip(steps, buffered_samples, strict=True):
            self._input_file.notes["printed"] = (
                "The responses that the log prints are stored as rollouts, assigned to steps "
                "by their order. No signal is computed from them."
            )
            yield ImportedRollout(step, rollout, location, printed=True)
