"""TensorBoard's event files: protocol buffers in TFRecord frames."""

import struct
from collections.abc import Iterator
from typing import Any

from rollscope_core.readers.lines import MAX_LINE_BYTES
from rollscope_core.readers.text import open_binary
from workbench.importers.items import (
    MAX_NAME,
    MAX_STEP,
    ImportedFile,
    Item,
    ScalarRecord,
    as_config,
)
from workbench.importers.number_parsing import parse_json

_HEADER, _CHECKSUM_BYTES = struct.Struct("<QI"), 4
_MAX_RECORD_BYTES = 16 * MAX_LINE_BYTES


def is_event_file(start: bytes) -> bool:
    """Return whether `start` has a TFRecord header.

    TensorBoard's reader checks every byte, slowly.
    """
    if len(start) < _HEADER.size or start[4:8] != bytes(4):
        return False
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    return masked_crc32c(start[:8]) == _HEADER.unpack_from(start)[1]


class EventFileReader:
    continues = True

    def __init__(self, input_file: ImportedFile) -> None:
        self._input_file, self._offset, self._count = input_file, 0, 0

    def read(self) -> Iterator[Item]:
        return _parse_events(self._iterate_records(), self._input_file)

    def _iterate_records(self) -> Iterator[tuple[str, bytes]]:
        input_file = self._input_file
        with open_binary(input_file.path) as (stream, file):
            stream.seek(self._offset)
            while header := stream.read(_HEADER.size):
                location = f"record {self._count + 1}"
                size = (
                    _HEADER.unpack(header)[0] if len(header) == _HEADER.size else _MAX_RECORD_BYTES
                )
                data = stream.read(size + _CHECKSUM_BYTES) if size < _MAX_RECORD_BYTES else b""
                if len(data) < size + _CHECKSUM_BYTES:
                    if not input_file.growing:
                        input_file.report_skipped("truncated or damaged file ends", location)
                    break
                self._offset += len(header) + len(data)
                self._count += 1
                yield location, data[:size]
                if not self._count % 4096:
                    input_file.report_progress(file.tell())
            input_file.report_progress(file.tell())


def _parse_events(records: Iterator[tuple[str, bytes]], input_file: ImportedFile) -> Iterator[Item]:
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto import event_pb2

    for location, data in records:
        try:
            event = event_pb2.Event.FromString(data)  # pyright: ignore[reportAttributeAccessIssue]
        except DecodeError:
            input_file.report_skipped("damaged records", location)
            continue
        if 0 <= event.step < MAX_STEP:
            for value in event.summary.value:
                if (scalar := _extract_scalar(value)) is not None:
                    yield ScalarRecord(event.step, {str(value.tag)[:MAX_NAME]: scalar})
                elif value.tag == "args/text_summary" and value.tensor.string_val:
                    settings = parse_json(value.tensor.string_val[0].decode(errors="replace"))
                    yield as_config(settings if isinstance(settings, dict) else {})
                else:
                    input_file.report_skipped("summaries that are not scalars", location)


def _extract_scalar(value: Any) -> float | None:
    """TensorFlow 2, and torch with `new_style`, write a scalar as a tensor."""
    if value.WhichOneof("value") == "simple_value":
        return value.simple_value
    tensor = value.tensor
    if tensor.tensor_shape.dim:
        return None
    values = [*tensor.float_val, *tensor.double_val, *tensor.int_val, *tensor.int64_val]
    packed = {(1, 4): "<f", (2, 8): "<d"}.get((tensor.dtype, len(tensor.tensor_content)))
    values += struct.unpack(packed, tensor.tensor_content) if packed else ()
    return float(values[0]) if len(values) == 1 else None
