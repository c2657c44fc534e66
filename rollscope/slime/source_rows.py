"""The dataset row behind a `Sample`, whose prompt is templated and whose metadata is modified."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from rollscope.dataset_rows import convert_value, encode_json
from rollscope.field_parser import as_text
from rollscope.hooks.function_wrapper import wrap_attribute

_GENERATED_KEYS = (
    *("start_rollout_id", "raw_reward", "round_number", "agent_metrics"),
    *("truncated", "use_tool", "ill_formed"),
)
"""Keys of `Sample.metadata` that slime sets or reads for a single rollout."""


class _Row(NamedTuple):
    row_index: int
    encoded: str
    prompt_key: str
    metadata_key: str


class RowIndex:
    """Has the rows of every `Dataset` that this process loaded, by prompt and label."""

    def __init__(self) -> None:
        self._rows: defaultdict[int, list[_Row]] = defaultdict(list)
        self._encoded_rows: list[str] | None = None
        self._unfiltered_samples: list[Any] | None = None

    def attach_to_module(self, module: ModuleType) -> None:
        wrap_attribute(module, "read_file", self._copy_rows)
        wrap_attribute(module, "filter_long_prompt", self._capture_samples)
        wrap_attribute(module.Dataset, "__init__", self._index_dataset)

    def build_row_fields(self, sample: Any, args: Any) -> dict[str, Any]:
        """Return the rollout fields of the row of `sample`, or else those that it has itself."""
        metadata = convert_value(sample.metadata if isinstance(sample.metadata, Mapping) else {})
        candidates = [(row, json.loads(row.encoded)) for row in self._rows.get(_hash(sample), ())]
        if len(candidates) > 1:
            candidates = [
                (row, columns)
                for row, columns in candidates
                if (columns.get(row.metadata_key) or {}).items() <= metadata.items()
            ]
        if candidates:
            row, columns = candidates[0]
            is_unique = len({other.row_index for other, _ in candidates}) == 1
            prompt = {row.prompt_key: columns.pop(row.prompt_key, None)}
            index = row.row_index if is_unique else None
            return {"prompt_columns": prompt, "metadata": columns, "row_index": index}
        columns = {
            getattr(args, "label_key", None) or "label": sample.label,
            getattr(args, "metadata_key", None) or "metadata": {
                key: value for key, value in metadata.items() if key not in _GENERATED_KEYS
            },
        }
        return {
            "prompt_columns": {getattr(args, "input_key", None) or "prompt": sample.prompt},
            "metadata": {name: value for name, value in columns.items() if value not in (None, {})},
        }

    def _copy_rows(self, original: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        for row in original(*args, **kwargs):
            if self._encoded_rows is not None:
                with contextlib.suppress(Exception):  # The dataset is then not indexed.
                    self._encoded_rows.append(encode_json(row))
            yield row

    def _capture_samples(self, original: Any, samples: Any, *args: Any, **kwargs: Any) -> Any:
        self._unfiltered_samples = samples
        return original(samples, *args, **kwargs)

    def _index_dataset(self, original: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
        self._encoded_rows = encoded_rows = []
        try:
            original(dataset, *args, **kwargs)
        finally:
            samples = self._unfiltered_samples
            self._encoded_rows = self._unfiltered_samples = None
        keys = (kwargs.get("prompt_key", "text"), kwargs.get("metadata_key", "metadata"))
        with contextlib.suppress(Exception):  # Its samples then provide their own columns.
            pairs = list(zip(samples or dataset.origin_samples, encoded_rows, strict=True))
            for index, (sample, encoded) in enumerate(pairs):
                self._rows[_hash(sample)].append(_Row(index, encoded, *keys))


def _hash(sample: Any) -> int:
    return hash((as_text(sample.prompt), as_text(sample.label)))
