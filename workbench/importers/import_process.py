"""Imports started by the app, in a subprocess that can outlive it and load heavy libraries."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import IO

from rollscope import InputError, run_directory
from rollscope_core.command_line import ERROR_VARIABLE
from workbench.importers.import_report import METRIC_NAMES_VARIABLE
from workbench.jobs.subcommands import ROLLSCOPE_ARGUMENTS

_COMMAND = (sys.executable, "-P", *ROLLSCOPE_ARGUMENTS, "import")
_DOUBLE_CLICK_SECONDS = 10


class ImportProcess:
    """A running import. `uploads` are keyed by their relative path, which can affect format
    detection. `names` is the text of a metric mapping.
    """

    def __init__(
        self,
        paths: Sequence[str],
        uploads: Mapping[str, IO[bytes]],
        out: Path,
        flags: Sequence[str],
        names: str = "",
    ) -> None:
        self.out, self._follows = out, "--follow" in flags
        self._ended: float | None = None
        self._directory = Path(tempfile.mkdtemp(prefix="rollscope-import-"))
        self._output = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._error = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115
        self._metric_names = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        variables = {
            ERROR_VARIABLE: self._error.name,
            METRIC_NAMES_VARIABLE: self._metric_names.name,
        }
        try:
            upload_paths = [self._save_upload(name, upload) for name, upload in uploads.items()]
            if names:
                flags = [
                    *flags,
                    f"--map={self._save_upload('names/map.yaml', BytesIO(names.encode()))}",
                ]
            self._process = subprocess.Popen(
                [*_COMMAND, f"--out={out}", *flags, "--", *paths, *upload_paths],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=os.environ | variables,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            shutil.rmtree(self._directory)
            raise InputError(f"Cannot start the import: {error}. Check the paths.") from error
        threading.Thread(target=self._clean_up, daemon=True).start()

    @property
    def is_current(self) -> bool:
        """Whether an identical request now is a double click rather than a new import."""
        if self._ended is None:
            return True
        if self._process.returncode:
            return False
        return (
            run_directory.is_run(self.out)
            and time.monotonic() - self._ended < _DOUBLE_CLICK_SECONDS
        )

    def wait_for_run(self) -> str:
        """Wait until the run exists, and return the command's output.

        A followed import keeps running.
        """
        while self._ended is None and not (self._follows and run_directory.is_run(self.out)):
            time.sleep(0.1)
        if self._process.returncode:
            raise InputError(self._read_output(self._error) or "The import ended without a reason.")
        lines = filter(str.strip, self._read_output(self._output).splitlines())
        return "\n".join(
            line for line in lines if not line.startswith(("Reading", "Next:", "Following"))
        )

    def get_unknown_metrics(self) -> list[str]:
        """The names in a log that was refused because too few of them are known."""
        return json.loads(self._read_output(self._metric_names) or "[]")

    def _read_output(self, file: IO[str]) -> str:
        """Return the text of `file`, with uploads under their original names."""
        file.seek(0)
        return re.sub(rf"{re.escape(str(self._directory))}/\d+/", "", file.read()).strip()

    def _save_upload(self, name: str, upload: IO[bytes]) -> str:
        upload_path = self._directory / name
        upload_path.parent.mkdir(parents=True)
        with upload_path.open("wb") as file:
            upload.seek(0)
            shutil.copyfileobj(upload, file)
        return str(upload_path)

    def _clean_up(self) -> None:
        self._process.wait()
        shutil.rmtree(self._directory, ignore_errors=True)
        self._ended = time.monotonic()
