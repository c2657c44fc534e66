"""Checks that a log continues the run of the logs before it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from rollscope import InputError
from workbench.importers.items import ImportedFile, ScalarRecord

_MODEL_KEY = re.compile(
    r"(?:^|\.|-)(?:model\.path|actor\.path|model_name|(?:model)?_name_or_path|hf.checkpoint)$"
)
_CHECKPOINT_PATH = re.compile(r"checkpoint|ckpt|step|iter", re.I)


class RunIdentity:
    def __init__(self) -> None:
        self._models: dict[str, tuple[str, ImportedFile]] = {}
        self._first: tuple[ScalarRecord, ImportedFile] | None = None
        self._started_paths: set[Path] = set()

    def check_config(self, settings: Mapping[str, Any], input_file: ImportedFile) -> None:
        """Refuse a log that trains another model. A resume may name its checkpoint instead."""
        for key, model in settings.items():
            if not (isinstance(model, str) and _MODEL_KEY.search(key)) or "${" in model:
                continue
            earlier_model, earlier_file = self._models.setdefault(key, (model, input_file))
            differs = Path(model).name.lower() != Path(earlier_model).name.lower()
            is_other_log = earlier_file is not input_file and bool(earlier_file.names)
            if differs and is_other_log and not _CHECKPOINT_PATH.search(model):
                _raise_mismatch(
                    earlier_file,
                    input_file,
                    f"{key} is {earlier_model} in one, {model} in the other",
                )

    def check_record(self, record: ScalarRecord, input_file: ImportedFile) -> None:
        """Refuse a log whose first training record does not come after the run's first."""
        if input_file.path in self._started_paths:
            return
        self._started_paths.add(input_file.path)
        first_record, first = self._first = self._first or (record, input_file)
        # A job that starts again in the same directory adds an event file to it.
        is_same_directory = first.path.parent == input_file.path.parent
        if first is input_file or (input_file.format == "tensorboard" and is_same_directory):
            return
        if record.values.keys().isdisjoint(first_record.values):
            return
        unit, start, first_start = "step", record.step, first_record.step
        if start is None and first_start is None:
            unit, start = "epoch", record.values.get("epoch")
            first_start = first_record.values.get("epoch")
        if start is not None and first_start is not None and start <= first_start:
            reason = f"the first starts at {unit} {first_start:g}, and the second at {start:g}"
            _raise_mismatch(first, input_file, reason)


def _raise_mismatch(first: ImportedFile, second: ImportedFile, reason: str) -> NoReturn:
    raise InputError(
        f"{second.path} does not continue the run in {first.path}: {reason}. Import "
        "each log separately, or name the logs of one run in order."
    )
