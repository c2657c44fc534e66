import gzip
import json
import tracemalloc
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollscope import InputError
from rollscope_core.readers import disk_list
from trainer.datafiles import load_rows, sources

PAIRS = [("One, two?", "3"), ("Café?", "4.5")]
OBJECTS = [{"question": "One, two?", "answer": 3.0}, {"question": "Café?", "answer": 4.5}]
JSONL = "".join(json.dumps(row) + "\n" for row in OBJECTS)
CHAT = [{"role": "user", "content": "2+2?"}]


@pytest.fixture
def load(tmp_path):
    def load_file(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_rows(str(path), **options)

    return load_file


def get_prompt_answer_pairs(rows):
    return [(row.prompt, row.answer) for row in rows]


SAVED = {
    "plain.csv": 'question,answer\n"One, two?",3\nCafé?,4.5\n',
    "semicolons.csv": "Question;ANSWER\r\nOne, two?;3\r\nCafé?;4.5\r\n".encode("cp1252"),
    "title.csv": 'Sums, week 3\n\nquestion,answer,,\n"One, two?",3,,\n,,,\nCafé?,4.5,,\n',
    "title-is-a-name.csv": 'Question\nquestion,answer\n"One, two?",3\nCafé?,4.5\n',
    "hint.csv": "sep=|\nquestion|answer\nOne, two?|3\nCafé?|4.5\n",
    "joined.csv": 'question,answer\n"One, two?",3\nquestion,answer\nCafé?,4.5\n',
    "indexed.csv": ',question,answer\n0,"One, two?",3\n1,Café?,4.5\n',
    "only-text.csv": 'id,riddle,answer\na1,"One, two?",3\na2,Café?,4.5\n',
    "excel-unicode.txt": "question\tanswer\r\nOne, two?\t3\r\nCafé?\t4.5\r\n".encode("utf-16"),
    "lines.jsonl": "\ufeff" + JSONL.replace("\n", "\n\n"),
    "lines.jsonl.gz": gzip.compress(JSONL.encode()),
    "no-extension": JSONL,
    "array.json": json.dumps(OBJECTS, indent=2),
    "wrapped.json": json.dumps({"data": OBJECTS}),
}


@pytest.mark.parametrize("name", SAVED)
def test_common_file_variants_load(load, name):
    assert get_prompt_answer_pairs(load(name, SAVED[name])) == PAIRS


def test_text_is_one_prompt_a_line(load):
    rows = load("a.txt", "Well, I liked it\n\n[sic] it was\n")
    assert get_prompt_answer_pairs(rows) == [("Well, I liked it", None), ("[sic] it was", None)]


def test_one_column_keeps_its_commas(load):
    assert get_prompt_answer_pairs(load("a.csv", "prompt\nWell, yes\nNo\n")) == [
        ("Well, yes", None),
        ("No", None),
    ]


def test_quoted_cells_span_lines(load):
    assert load("a.csv", 'prompt,n\n"a\n""b""",1\n')[0].prompt == 'a\n"b"'


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_verl_parquet(load, pack):
    source = {"prompt": CHAT, "reward_model": {"ground_truth": "4"}, "level": 1}
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist([source]), sink)
    [row] = load("a.parquet", pack(sink.getvalue().to_pybytes()))
    assert (row.prompt, row.answer, row.fields) == (CHAT, "4", source)


def test_final_reply_is_answer_not_prompt(load):
    line = json.dumps({"messages": [*CHAT, {"role": "assistant", "content": "4"}]})
    [row] = load("a.jsonl", line)
    assert (row.prompt, row.answer, len(row.fields["messages"])) == (CHAT, "4", 2)


def test_named_fields_reach_into_nested_ones(load):
    line = json.dumps({"prompt": "no", "a": {"Ask": "yes"}, "b": {"c": 0}})
    assert get_prompt_answer_pairs(
        load("a.jsonl", line, prompt_field="a.ask", answer_field="b.c")
    ) == [("yes", "0")]


@pytest.mark.parametrize(
    ("value", "text"), [(100.0, "100"), (1e-7, "0.0000001"), (["x"], "x"), (float("nan"), None)]
)
def test_answers_become_text(load, value, text):
    assert load("a.jsonl", json.dumps({"prompt": "p", "answer": value}))[0].answer == text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", " \n", "no rows"),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.csv", "left,right\nab,cd\n", "prompt_field to one of: left, right"),
        ("a.csv", "What is two and two?,4\nAnd three?,5\n", "not a column name"),
        ("a.csv", "prompt,answer\na,1\nb,c,2\n", "line 3: 3 cells under a header of 2"),
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: a quoted cell"),
        ("a.csv", "prompt,prompt\na,b\n", "duplicate column"),
        ("a.csv", "prompt,answer\na,1\n,2\n", "line 3: 'prompt' is missing"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}\n', "line 3: not valid"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "'prompt' appears twice"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": [1]}', "line 2.*not text or a list of messages"),
        ("a.json", "[1, 2]", "row 1: 1 is not a record"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.parquet", "PAR1 cut", "damaged"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value[:24],
)
def test_errors_name_the_cause(load, name, content, cause):
    with pytest.raises(InputError, match=cause):
        load(name, content)


def test_named_column_must_exist(load):
    with pytest.raises(InputError, match=r"no column 'gold'.*answer_field.*question, answer"):
        load("a.jsonl", JSONL, answer_field="gold")


LARGE = {
    "a.jsonl": lambda rows: "\n".join(map(json.dumps, rows)),
    "a.json": lambda rows: json.dumps({"version": 1, "data": rows, "license": "MIT"}),
    "a.csv": lambda rows: (
        "question,answer\n" + "".join(f"{row['question']},{row['answer']}\n" for row in rows)
    ),
}


@pytest.mark.parametrize("name", LARGE)
def test_rows_stay_on_disk(load, name):
    source_rows = [{"question": f"{n} {'x' * 4000}", "answer": str(n)} for n in range(1000)]
    content = LARGE[name](source_rows)
    load(name, LARGE[name](source_rows[:2]))  # Imports and caches are not counted.
    tracemalloc.start()
    rows = load(name, content)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert allocated_bytes < len(content) / 10
    assert [row.fields for row in rows] == source_rows and rows[-1].answer == "999"


def test_full_temporary_directory_is_reported(load, monkeypatch):
    monkeypatch.setattr(disk_list, "_CHECK_BYTES", 1)
    monkeypatch.setattr(disk_list, "_MIN_FREE_BYTES", 2**62)
    with pytest.raises(InputError, match=r"no free space for the rows of .*TMPDIR"):
        load("a.jsonl", JSONL)


def test_validation_split_matches_first_release(tmp_path):
    from trainer.config import build_config
    from trainer.rollouts.prompts import load_dataset

    rows = [{"prompt": f"Question {n * n % 61}", "answer": n} for n in range(90)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = build_config({"data": {"path": str(tmp_path / "a.jsonl"), "holdout": 5}})
    dataset = load_dataset(config, SimpleNamespace(needs_answers=True))
    released = (["74", "89", "70", "71", "86"], "1e524373dff0")
    assert ([row.answer for row in dataset.validation], dataset.compute_digest()[:12]) == released


@pytest.mark.parametrize("path", ["data/train.jsonl", "./prompts", "a/b/c", "TRAIN.CSV.gz"])
def test_missing_file_is_not_looked_up_on_hub(monkeypatch, path):
    monkeypatch.setattr(sources, "read_dataset", lambda *_: pytest.fail("went to the hub"))
    with pytest.raises(InputError, match="does not exist"):
        load_rows(path)


def test_dataset_directory(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    directory = tmp_path / "sums"
    directory.mkdir()
    (directory / "train.jsonl").write_text(JSONL)
    (directory / "test.jsonl").write_text('{"question": "Held out?", "answer": 1.5}\n')
    assert get_prompt_answer_pairs(load_rows(str(directory))) == PAIRS
    assert get_prompt_answer_pairs(load_rows(str(directory), split="test")) == [
        ("Held out?", "1.5")
    ]
    with pytest.raises(InputError, match=r"no split 'dev'.*train, test"):
        load_rows(str(directory), split="dev")
    datasets.Dataset.from_list(OBJECTS).save_to_disk(tmp_path / "saved")
    assert get_prompt_answer_pairs(load_rows(str(tmp_path / "saved"))) == PAIRS
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="Cannot load the dataset"):
        load_rows(str(tmp_path / "empty"))


SUMS = "question,answer\nOne and one?,2\nTwo and two?,4\n"


@pytest.mark.parametrize(
    "footer",
    [
        "Total,6\n",
        "\nTOTAL:,6\n,,\n",
        "Subtotal,6\nGrand total,6\nAverage,3.0\n",
        "Total,6\nExported from Sheets\n",
        "Total: 2\n",
        ",\nChecked by Anna\nDo not share\n",
    ],
)
def test_footer_rows_are_dropped(load, footer):
    assert get_prompt_answer_pairs(load("sums.csv", SUMS + footer)) == [
        ("One and one?", "2"),
        ("Two and two?", "4"),
    ]


def test_table_copied_with_its_markdown_fence(load):
    fenced_rows = load("fenced.csv", f"```csv\n{SUMS}```\n")
    assert get_prompt_answer_pairs(fenced_rows) == [("One and one?", "2"), ("Two and two?", "4")]


@pytest.mark.parametrize(
    "table",
    [
        SUMS + "Total of 3 and 3?,6\n",
        SUMS + "An open question\n",
        SUMS + "Sum,the result of adding\n",
        "prompt,answer\ncat,3\nmouse,5\ntotal,5\n",
    ],
)
def test_final_data_row_is_kept(load, table):
    assert len(load("rows.csv", table)) == 3


@pytest.mark.slow
def test_run_that_began_with_footer_resumes_with_it(train, tmp_path, monkeypatch):
    (tmp_path / "sums.csv").write_text("prompt,answer\na b,2\nb c,4\nTotal,6\n")
    with monkeypatch.context() as released:
        released.setattr("trainer.datafiles.sources.find_footer_start", len)
        run = train(f"steps=1 data.path={tmp_path}/sums.csv")
    prompts = "SELECT count(DISTINCT prompt_id) AS n FROM groups WHERE step = 2"
    assert train.resume_run(run, "steps=2").rows(prompts) == [{"n": 3}]
    assert train(f"steps=2 data.path={tmp_path}/sums.csv", "new").rows(prompts) == [{"n": 2}]
