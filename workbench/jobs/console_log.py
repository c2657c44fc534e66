"""Appending console output to a log, redacted, in a thread that never blocks the producer."""

import contextlib
import queue
import threading
import time
from pathlib import Path

from rollscope.secrets import redact_text

DROPPED_OUTPUT_NOTICE = "rollscope: console output is missing here, as the log's buffer was full."
_MAX_BUFFER_BYTES = 512 * 2**20
_MAX_LINE_BYTES = 2**20
_RETRY_SECONDS = 0.5
_BURST_CHUNK_BYTES, _BURST_SECONDS = 2**17, 0.02


class ConsoleLog:
    """Output that cannot be written yet, as on a full disk, is buffered in memory in order."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        self._partial_lines: dict[int, bytes] = {}
        self._queue: queue.SimpleQueue[bytes | queue.SimpleQueue[bytes]] = queue.SimpleQueue()
        self._queued_bytes = self._dequeued_bytes = 0
        self._dropping, self._burst_end = False, 0.0
        self._unwritten = bytearray()
        self._written_prefix = b""
        """The part of the first unwritten line that is already in the file."""
        threading.Thread(target=self._write_forever, daemon=True).start()

    def append_chunk(self, stream_id: int, chunk: bytes) -> None:
        """Only whole lines are queued, since a secret may span two chunks."""
        data = self._partial_lines.pop(stream_id, b"") + chunk
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - end > _MAX_LINE_BYTES:
            end = len(data)
        self._partial_lines[stream_id] = data[end:]
        self._enqueue_lines(data[:end])
        if len(chunk) >= _BURST_CHUNK_BYTES:
            self._burst_end = time.monotonic() + _BURST_SECONDS

    def flush(self) -> bytes:
        """Wait for the queue to drain, and return the lines that could not be written."""
        while self._partial_lines:
            line = self._partial_lines.popitem()[1]
            self._enqueue_lines(line and line + b"\n")
        reply = queue.SimpleQueue[bytes]()
        self._queue.put(reply)
        return reply.get()

    def _enqueue_lines(self, lines: bytes) -> None:
        buffered_bytes = self._queued_bytes - self._dequeued_bytes + len(self._unwritten)
        was_dropping, self._dropping = self._dropping, buffered_bytes > _MAX_BUFFER_BYTES
        if self._dropping:
            lines = b"" if was_dropping else f"{DROPPED_OUTPUT_NOTICE}\n".encode()
        if lines:
            self._queued_bytes += len(lines)
            self._queue.put(lines)

    def _write_forever(self) -> None:
        while True:
            item = None
            with contextlib.suppress(queue.Empty):
                item = self._queue.get(timeout=_RETRY_SECONDS if self._unwritten else None)
            if isinstance(item, bytes):
                self._wait_for_end_of_burst()
                self._unwritten += redact_text(item.decode(errors="replace")).encode()
                self._dequeued_bytes += len(item)
            self._write_pending()
            if isinstance(item, queue.SimpleQueue):
                item.put(self._written_prefix + self._unwritten if self._unwritten else b"")

    def _wait_for_end_of_burst(self) -> None:
        """Redaction holds the GIL, which the producer needs to keep up with a burst."""
        while time.monotonic() < self._burst_end:
            if self._queued_bytes - self._dequeued_bytes > _MAX_BUFFER_BYTES // 2:
                return
            time.sleep(_BURST_SECONDS)

    def _write_pending(self) -> None:
        with contextlib.suppress(OSError):
            while self._unwritten:
                count = self._file.write(self._unwritten)
                written_bytes = self._written_prefix + self._unwritten[:count]
                self._written_prefix = written_bytes[max(map(written_bytes.rfind, b"\r\n")) + 1 :]
                del self._unwritten[:count]
