"""Readers of W&B runs: a local `.wandb` file, or a run on a server."""

import contextlib
import netrc
import os
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any

from rollscope import InputError
from rollscope.secrets import redact_text
from rollscope_core.readers.lines import MAX_LINE_BYTES, Line
from rollscope_core.readers.rows import TableRow
from rollscope_core.readers.text import open_binary
from workbench.importers import rows
from workbench.importers.console import ConsoleParser
from workbench.importers.items import ImportedFile, Item, LogMessage, as_config, flatten_untrusted
from workbench.importers.number_parsing import parse_json

MAGIC = b":W&B"
RUN_PATH = re.compile(
    r"(?:wandb:/{0,2}|https?:/+(?:[\w-]+\.)*wandb\.\w+/)?"
    r"(?P<entity>[\w.-]+)/(?P<project>[\w.%-]+)/(?:runs/)?(?P<run>[\w-]+)(?:[/?#].*)?"
)
# After a 7-byte header, the file is a LevelDB log: checksummed fragments in blocks of 32 KiB.
_BLOCK, _FRAGMENT = 32_768, struct.Struct("<IHB")
_FULL, _FIRST, _LAST = 1, 2, 4
_API_SECONDS = 30


class WandbFileReader:
    def __init__(self, input_file: ImportedFile) -> None:
        self._input_file, self._console = input_file, ConsoleParser(input_file, metrics=False)
        self._table = rows.TableReader(input_file, self, grows=True)
        self._offset, self._count, self._step, self._rest = _FRAGMENT.size, 0, 0, ""
        self._messages: list[LogMessage] = []

    @property
    def continues(self) -> bool:
        return self._table.continues

    def read(self) -> Iterator[Item]:
        """The config first, since trainers add to it after the run has begun."""
        settings, skipped = {}, self._input_file.skipped.copy()
        for record, _ in _iterate_records(self._input_file, self._offset):
            for update in (*record.run.config.update, *record.config.update):
                settings[_format_key(update, ".")] = parse_json(update.value_json)
        yield as_config(settings)
        self._input_file.skipped = skipped
        yield from self._table.read()
        messages, self._messages = self._messages, []
        yield from messages

    def __iter__(self) -> Iterator[TableRow]:
        """The history's new rows. The console output between them goes to the messages."""
        for record, end in _iterate_records(self._input_file, self._offset):
            self._offset, self._count = end, self._count + 1
            if items := record.history.item:
                fields = {_format_key(item, "/"): parse_json(item.value_json) for item in items}
                fields = flatten_untrusted({"_step": record.history.step.num} | fields, "/")
                self._step = rows.get_record_step(fields) or self._step
                yield TableRow(f"record {self._count}", fields)
            output = self._rest[-MAX_LINE_BYTES // 16 :] + record.output_raw.line
            *lines, self._rest = re.split("[\r\n]", output)
            for text in lines:
                parsed_items = self._console.feed_line(Line(self._count, text))
                messages = (item for item in parsed_items if isinstance(item, LogMessage))
                self._messages += [message._replace(step=self._step + 1) for message in messages]


def is_logged_in() -> bool:
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        return "WANDB_API_KEY" in os.environ or any("wandb" in h for h in netrc.netrc().hosts)
    return False


class WandbServerReader:
    """Reads a run with the server and login that the `wandb` command uses."""

    continues = False

    def __init__(self, input_file: ImportedFile, path: re.Match[str]) -> None:
        self._input_file, self._name = input_file, "/".join(path.groups())

    def read(self) -> Iterator[Item]:
        import wandb

        try:
            run = wandb.Api(timeout=_API_SECONDS).run(self._name)
            yield as_config(run.config)
            history_rows = enumerate(run.scan_history(use_cache=False), 1)
            history = (TableRow(f"row {number}", row) for number, row in history_rows)
            yield from rows.TableReader(self._input_file, history).read()
        except InputError:
            raise
        except Exception as error:  # The client raises many exception types.
            raise InputError(
                f"{self._input_file.path} is no file, and W&B did not give the run {self._name} "
                f"({redact_text(str(error))[:300]}). Check the path, and log in with `wandb login`."
            ) from error


def _format_key(item: Any, separator: str) -> str:
    return item.key or separator.join(item.nested_key)


def _iterate_records(input_file: ImportedFile, start: int) -> Iterator[tuple[Any, int]]:
    """Yield the records from byte `start`, each with its end offset."""
    from google.protobuf.message import DecodeError
    from wandb.proto import wandb_internal_pb2

    protocol: Any = wandb_internal_pb2  # Its classes are made as it loads.
    fragments: list[bytes] = []
    for kind, data, end in _iterate_fragments(input_file, start):
        fragments = (
            [data] if kind in (_FULL, _FIRST) else [*fragments, data] if fragments and kind else []
        )
        if kind in (_FULL, _LAST) and fragments:
            try:
                yield protocol.Record.FromString(b"".join(fragments)), end
            except DecodeError:
                input_file.report_skipped("damaged records", f"byte {end}")
            fragments = []


def _iterate_fragments(input_file: ImportedFile, first: int) -> Iterator[tuple[int, bytes, int]]:
    """A damaged fragment has the kind 0, and ends its block."""
    with open_binary(input_file.path) as (stream, file):
        offset = first % _BLOCK
        start = stream.seek(first - offset)
        while block := stream.read(_BLOCK):
            while offset + _FRAGMENT.size <= len(block):
                checksum, size, kind = _FRAGMENT.unpack_from(block, offset)
                location, offset = f"byte {start + offset}", offset + _FRAGMENT.size + size
                data = block[offset - size : offset]
                if zlib.crc32(bytes([kind]) + data) != checksum:
                    if (kind or size) and not (input_file.growing and offset > len(block)):
                        input_file.report_skipped("damaged or truncated records", location)
                    yield 0, b"", start + offset
                    break
                yield kind, data, start + offset
            offset, start = 0, start + len(block)
            input_file.report_progress(file.tell())
