"""DuckDB's parse of a CSV, in chunks, against Python's own writer."""

import csv
import random

import pytest

from rollscope_core.readers import csv_rows
from rollscope_core.readers.lines import InputFile
from rollscope_core.readers.tables import read_table

PIECES = ["a", "bc", "\n", "\n\n", '"', ",", ";", "é", "x y"]


@pytest.mark.parametrize("seed", range(12))
def test_cells_and_line_numbers_are_independent_of_chunk_size(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(csv_rows, "_CHUNK_CHARACTERS", rng.choice([5, 30, 10_000]))
    rows = [[f"<{''.join(rng.choices(PIECES, k=4))}>" for _ in "ab"] for _ in range(8)]
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=rng.choice(",;\t")).writerows([["prompt", "n"], *rows])
    actual = list(read_table(InputFile(tmp_path / "a.csv"), "prompt".__eq__))

    assert [list(row.fields.values()) for row in actual] == rows
    above = sum(1 + "".join(row).count("\n") for row in rows[:-1])
    assert actual[-1].location == f"line {2 + above}"
