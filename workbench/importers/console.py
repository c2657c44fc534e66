"""A parser of a trainer's console output, which finds metrics, config and messages."""

import re
from collections.abc import Iterable, Iterator

from rollscope.secrets import find_file_secrets, register_secrets
from rollscope_core.readers.lines import Line, LineReader
from rollscope_core.readers.text import UNICODE_ENCODINGS
from workbench.importers.console_config import ConfigFinder
from workbench.importers.console_messages import MessageFinder
from workbench.importers.console_metrics import MetricFinder
from workbench.importers.console_samples import PrintedResponseParser
from workbench.importers.items import ImportedFile, Item, ScalarRecord
from workbench.importers.number_parsing import is_container_record, parse_json

_MAX_LINE_LENGTH = 2**20
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;?]{0,30}[A-Za-z]|\x1b\][^\x07\x1b]{0,300}(?:\x07|\x1b\\)")
# Ray's actors, torchrun's ranks and srun's labels. W&B and Docker put a time before them.
_PREFIX = re.compile(
    r"(?:\d{4}-\d\d-\d\d[T ][\d:.,]{8,20}Z? (?=[(\[]))?"
    r"(?:\((?P<actor>[^()]{0,120}?pid=\d+[^()]{0,80})\) ?"
    r"|\[(?:rank ?|default)(?P<rank>\d+)\]:? ?| {0,3}(?P<task>\d{1,4}): (?=step:|\{'))"
)
_BAR = re.compile(r"(?:\| {0,9}(\d{1,12})/\d{1,12}|(?<![\d.])(\d{1,12})it) \[\d+:\d\d")
_OTHER_BARS = re.compile(
    r"Loading|Download|Fetch|Map|Filter|Process|Captur|Generat|Evaluat|Validat|Writ|Adding|rollout|sweep",
    re.I,
)
# A bar prints no line end, so another process's line may follow it at once.
_AFTER_BAR = re.compile(r"(?<=\])(?=\[(?:rank ?|default)\d|\([^()]{0,120}?pid=\d)")
_MAY_HOLD_SECRET = re.compile(r"key|token|secret|passw|login|authorization|://", re.I)
_REPEATED = re.compile(r" \[repeated \d+x across cluster\].*")


class ConsoleParser:
    def __init__(self, input_file: ImportedFile, *, metrics: bool = True) -> None:
        self._input_file = input_file
        self._metrics = MetricFinder(input_file) if metrics else None
        self._config, self._messages = ConfigFinder(), MessageFinder()
        self._samples, self._bar = PrintedResponseParser(input_file), None

    def feed_line(self, line: Line) -> Iterator[Item]:
        if not (text := line.text):
            return
        if len(text) > _MAX_LINE_LENGTH:
            self._input_file.report_skipped("lines of over 1 MiB", f"line {line.number}")
            return
        if text.startswith('{"log":') and is_container_record(record := parse_json(text)):
            for part in re.split("[\r\n]", record["log"]):
                yield from self._feed_text(line, part)
        else:
            yield from self._feed_text(line, text)

    def _feed_text(self, line: Line, text: str) -> Iterator[Item]:
        text = _ANSI_ESCAPE.sub("", text) if "\x1b" in text else text
        text = _REPEATED.sub("", text) if " across cluster]" in text else text
        bar = _BAR.search(text) if "it/s" in text or "s/it" in text else None
        if bar and (next_line := _AFTER_BAR.search(text, bar.end(), bar.end() + 400)):
            yield from self._parse_text(line, text[: next_line.start()])
            text = text[next_line.start() :]
        yield from self._parse_text(line, text)

    def _parse_text(self, line: Line, text: str) -> Iterator[Item]:
        stream = rank = None
        if prefix := _PREFIX.match(text):
            text, rank = text[prefix.end() :], prefix["rank"] or prefix["task"]
            stream = prefix["actor"] or rank
        bar = _BAR.search(text) if "it/s" in text or "s/it" in text else None
        if bar and _OTHER_BARS.search(text, 0, min(40, bar.start())):
            bar = None
        self._bar = int(bar[1] or bar[2]) if bar else self._bar
        if self._metrics:
            records = self._metrics.feed_line(line, text, (stream, rank), self._bar, bool(bar))
            if records is not None:
                yield from self._attach_samples(records)
                return
        if _MAY_HOLD_SECRET.search(text):  # A later error may quote the value without its name.
            register_secrets(find_file_secrets(text))
        self._samples.feed_line(text, f"line {line.number}")
        if config := self._config.feed_line(text, stream):
            yield config
        if message := self._messages.feed_line(text, stream, self._bar):
            yield message

    def flush_records(self) -> Iterator[Item]:
        """Flush buffered records, at the current end of the log."""
        if self._metrics:
            yield from self._attach_samples(self._metrics.flush_records())
        yield from self._samples.assign_remaining()

    def _attach_samples(self, records: Iterable[ScalarRecord]) -> Iterator[Item]:
        for record in records:
            yield record
            yield from self._samples.assign_to_step(record.step)


class ConsoleReader:
    continues = True

    def __init__(self, input_file: ImportedFile) -> None:
        self._lines = LineReader(input_file, UNICODE_ENCODINGS)
        self._console = ConsoleParser(input_file)

    def read(self) -> Iterator[Item]:
        for line in self._lines:
            yield from self._console.feed_line(line)
        yield from self._console.flush_records()
