"""An incremental line reader for text files of any size, which may still be growing."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rollscope import InputError
from rollscope_core.readers import text

MAX_LINE_BYTES = 16 * 2**20
_BLOCK_BYTES = 2**20
_NUL_RUN = re.compile(b"\0{16,}")
"""NUL bytes that a crash or a truncating log rotation leaves."""


class Line(NamedTuple):
    number: int
    text: str
    ended: bool = True


@dataclass
class InputFile:
    """An input file and its error policy. By default, damaged content raises `InputError`."""

    path: Path
    growing: bool = False
    """Whether the file is still being written, so that an unterminated last line is held back."""
    errors: str = "strict"
    """The decoding error handler, as for `bytes.decode`."""

    def report_skipped(self, reason: str, location: str) -> None:
        raise InputError(f"{self.path}, {location}: {reason} cannot be read. Correct or delete it.")

    def report_progress(self, position: int) -> None:
        """Report that `position` bytes of the file have been read."""

    def create_decoder(
        self, encodings: tuple[str, ...] = text.ALL_ENCODINGS
    ) -> codecs.IncrementalDecoder:
        sample = _NUL_RUN.sub(b"", text.read_head(self.path, text.SAMPLE_BYTES))
        encoding = text.detect_encoding(sample, self.path, encodings)
        return codecs.getincrementaldecoder(encoding)(self.errors)


class LineReader:
    """Each iteration resumes where the last ended. A carriage return also ends a line."""

    def __init__(self, source: InputFile, encodings: tuple[str, ...] = text.ALL_ENCODINGS) -> None:
        self._source, self._decoder = source, source.create_decoder(encodings)
        self._offset, self._number, self._partial_line, self._is_overlong = 0, 1, "", False

    def __iter__(self) -> Iterator[Line]:
        source = self._source
        with text.open_binary(source.path) as (stream, file):
            stream.seek(self._offset)
            while block := stream.read(_BLOCK_BYTES):
                self._offset += len(block)
                try:
                    decoded = self._decoder.decode(block)
                except UnicodeDecodeError as error:
                    raise text.build_decode_error(error.encoding, source.path) from error
                yield from self._split_block(decoded.replace("\0", ""))
                source.report_progress(file.tell())
        if self._partial_line and not source.growing:
            last_line = self._partial_line.removesuffix("\x1a").lstrip("\ufeff")
            self._partial_line = ""
            if not self._is_overlong:
                yield Line(self._number, last_line.rstrip("\r"), ended=last_line.endswith("\r"))

    def _split_block(self, block: str) -> Iterator[Line]:
        block = self._partial_line + block
        carriage_return = (
            "\r" if block.endswith("\r") else ""
        )  # Its line feed may be in the next block.
        *lines, self._partial_line = block.rstrip("\r").split("\n")
        # A progress bar may redraw for hours without a line feed.
        redrawn, _, self._partial_line = self._partial_line.rpartition("\r")
        self._partial_line += carriage_return
        for line in lines:
            yield from self._split_redraws(line)
            self._number += 1
        if redrawn:
            yield from self._split_redraws(redrawn)
        if len(self._partial_line) > MAX_LINE_BYTES:
            if not self._is_overlong:
                self._source.report_skipped("lines of over 16 MiB", f"line {self._number}")
            self._partial_line, self._is_overlong = "", True

    def _split_redraws(self, line: str) -> list[Line]:
        segments = line.rstrip("\r").split("\r")[1 if self._is_overlong else 0 :]
        self._is_overlong = False
        return [Line(self._number, segment.lstrip("\ufeff")) for segment in segments]
