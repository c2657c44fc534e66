"""JSON that is read a window at a time, wherever the window ends."""

import json

import pytest

from rollscope import InputError
from rollscope_core.readers import json_rows
from rollscope_core.readers.disk_list import LazyList

HISTORY = [
    {"step": n, "loss": float("-inf") if n % 3 else 1e-5 * n, "note": "é\N{GRINNING FACE}]}" * n}
    for n in range(12)
]
STATE = {"epoch": 123456.789, "log_history": HISTORY, "flags": {"a": [True]}, "max_steps": 12}


@pytest.mark.parametrize("indent", [None, 2])
def test_object_is_independent_of_buffer_size(tmp_path, monkeypatch, indent):
    (path := tmp_path / "state.json").write_text(json.dumps(STATE, indent=indent))
    for ahead in range(12, 40):
        monkeypatch.setattr(json_rows, "_READ_AHEAD", ahead)
        state = json_rows.read_object(path)
        assert isinstance(state["log_history"], LazyList)
        assert state | {"log_history": list(state["log_history"])} == STATE
        assert [row.fields for row in json_rows.read_json(path)] == HISTORY


def test_truncated_object_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "_READ_AHEAD", 16)
    full_text = json.dumps(STATE, indent=1)
    for end in (*range(1, len(full_text), 37), len(full_text) - 1):
        (path := tmp_path / "state.json").write_text(full_text[:end])
        with pytest.raises(InputError, match=r"line \d+: not valid JSON"):
            json_rows.read_object(path)
