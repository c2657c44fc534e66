import itertools

import pytest

from store import Run
from workbench.cli.import_command import build_import_options
from workbench.importers.pipeline import import_run


@pytest.fixture
def imported(tmp_path):
    """Imports a text or bytes, or paths. The run gets the import's `summary` and `curve`."""
    numbers = itertools.count()

    def run(content, name="train.log", **options):
        directory = tmp_path / f"import-{next(numbers)}"
        directory.mkdir()
        paths = content
        if not isinstance(content, list):
            paths = [directory / name]
            paths[0].write_bytes(content.encode() if isinstance(content, str) else content)
        summary = import_run(paths, directory / "out" / "run", build_import_options(**options))
        imported_run = Run(directory / "out" / "run")
        imported_run.notes = " ".join(summary.notes)
        imported_run.curve = lambda name, table="signals": {
            row["step"]: row["value"]
            for row in imported_run.rows(
                f"SELECT * FROM {table} WHERE name = ? ORDER BY step", [name]
            )
        }
        return imported_run

    return run
