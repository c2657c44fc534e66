import gzip
import io
import json
import os
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollscope import InputError
from rollscope_core.readers import csv_rows, json_rows
from trainer.retrieval import Passage
from trainer.retrieval.corpus import read_corpus

ROWS = [
    {"id": "0", "title": '"J" Is for Café', "text": "One, two; three."},
    {"id": "1", "title": "Zürich", "text": "A city.\nIt has a lake."},
]
CONTENTS = ['""J" Is for Café"\nOne, two; three.', '"Zürich"\nA city.\nIt has a lake.']
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = 'ID{0}Title{0}Text\n0{0}"""J"" Is for Café"{0}"One, two; three."\n\n'
TABLE += '1{0}Zürich{0}"A city.\nIt has a lake."\n'


def build_parquet():
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS), sink)
    return sink.getvalue()


def build_tar():
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("wiki.jsonl"))
    return sink.getvalue()


FILES = {
    "plain.jsonl": LINES.encode(),
    "marked.JSONL": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "wide.jsonl": LINES.encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "search-r1.jsonl": "\n".join(json.dumps({"contents": c}) for c in CONTENTS).encode(),
    "corpus.json": json.dumps(CONTENTS).encode(),
    "objects.json": json.dumps(ROWS, indent=2).encode(),
    "commas.csv": TABLE.format(",").replace("\n", "\r\n").encode("utf-8-sig"),
    "excel.csv": ("sep=;\nMy passages\n" + TABLE.format(";")).encode(),
    "tabs.tsv": TABLE.format("\t").encode("utf-16"),
    "table.parquet": build_parquet(),
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_passages(name, streamed, tmp_path, monkeypatch):
    if streamed:
        monkeypatch.setattr(json_rows, "_READ_AHEAD", 30)
        monkeypatch.setattr(csv_rows, "_CHUNK_CHARACTERS", 10)
    (tmp_path / name).write_bytes(FILES[name])
    rows = list(read_corpus(tmp_path / name))
    assert [(row["id"], row["contents"]) for row in rows] == list(zip("01", CONTENTS, strict=True))


def test_array_longer_than_its_window(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "_READ_AHEAD", 40)
    items = [f'], "{n}' * (n % 4) for n in range(200)]
    (tmp_path / "corpus.json").write_text(json.dumps(items, indent=1))
    assert [row["contents"] for row in read_corpus(tmp_path / "corpus.json")] == items


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no passages"),
        (b"[]", "no passages"),
        (LINES.encode() + b'{"text": "cut', "line 3: not valid JSON"),
        (b'["a", "b', "row 2: not valid JSON"),
        (b'["a", "b"', "row 3: not valid JSON"),
        (b'{"text": "a"}\n{"question": "b"}', "line 2: .* is not a passage"),
        (b"name,age\nAda,36\n", "no column called"),
        (b"title,text\na,b,c\n", "line 2: 3 cells"),
        (b'title,text\na,"b\nc,d\n', "line 2"),
        (gzip.compress(LINES.encode())[:-12], "truncated gzip"),
        (build_parquet()[:-9], "truncated Parquet"),
        (build_tar(), "Unpack an archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_has_location_and_cause(data, message, tmp_path):
    path = tmp_path / ("corpus.json" if data.startswith(b"[") else "corpus")
    path.write_bytes(data)
    with pytest.raises(InputError, match=message):
        list(read_corpus(path))


def test_pipe_is_rejected_without_reading(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="is a pipe"):
        list(read_corpus(tmp_path / "pipe"))


@pytest.mark.parametrize("title", ["", "Plain", '"Quoted"'])
@pytest.mark.parametrize("body", ["One line.", "Two\nlines."])
def test_title_and_text_round_trip_through_contents(title, body):
    passage = Passage("1", title, body)
    assert Passage.from_contents("1", passage.contents) == passage
