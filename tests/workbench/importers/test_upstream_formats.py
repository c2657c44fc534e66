"""Dumps and metrics that follow each trainer's writer, in the cases that are easy to misread."""

import csv
import io
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.workbench.importers import logs
from tests.workbench.importers.test_dumps import AREAL, NEMO, PRIME, TINKER
from workbench.analysis.fault_fixes import diagnose_with_fault_fixes
from workbench.importers import file_discovery


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(logs.format_jsonl(rows))


def get_column(run, name, table="rollouts"):
    return [row[name] for row in run.rows(f"FROM {table} ORDER BY step, {name}")]


def test_verl_padding_rows_are_not_rollouts(imported):
    real = [{"input": "q", "output": "7", "score": 1.0, "uid": f"a_{i}_0"} for i in range(5)]
    padding = {"input": "", "output": "", "score": 0.0, "uid": f"pad{'0f' * 16}_0_0"}
    run = imported(logs.format_jsonl([*real, *[padding] * 3]), "1.jsonl")

    assert (run.curve("reward"), get_column(run, "response")) == ({1: 1.0}, ["7"] * 5)


def test_nemo_placeholder_log_probabilities_are_not_measurements(imported):
    run = imported(
        logs.format_jsonl([NEMO | {"prev_logprobs": [[0.0] * 5]}]), "train_data_step3.jsonl"
    )

    assert get_column(run, "sampler_gap") == [None]
    assert get_column(run, "logp_sampler", "tokens") == [-2.0, -1.0]


def test_nemo_gym_rollouts_are_grouped_by_prompt_tokens(imported):
    rows = [
        NEMO | {"content": [[""] * 4], "token_ids": [[index // 2, 8, 5, 6, 0]]}
        for index in range(6)
    ]
    run = imported(logs.format_jsonl(rows), "train_data_step3.jsonl")

    assert get_column(run, "size", "groups") == [2, 2, 2]
    assert get_column(run, "response") == [""] * 6


def test_token_exports_without_text_are_not_empty_responses(imported):
    rows = [PRIME | {"step": step} for step in range(1, 21) for _ in range(16)]
    result = diagnose_with_fault_fixes(imported(logs.format_jsonl(rows), "rank_0.jsonl"))

    assert "degenerate-output" in [rule.rule for rule in result.not_assessable]


def make_prime_episode(step, score, kind="train"):
    nodes = [
        {"message": {"role": "user", "content": "2+2?"}, "mask": [False]},
        {"message": {"role": "assistant", "content": "4"}, "sampled": True, "mask": [True] * 2},
    ]
    info = {"kind": kind, "dispatch": {"step": step}, "arrival": {"step": step + score}}
    trace = {"nodes": nodes, "info": info, "rewards": {"match": {"score": score, "weight": 0.5}}}
    return {"id": "e", "group": {"id": f"g{step}"}, "traces": [trace]}


@pytest.mark.parametrize("name", ["stream.jsonl", "stream/00000.jsonl", "stream/00000.jsonl.zst"])
def test_prime_rl_trace_stream(imported, tmp_path, name):
    root = tmp_path / "prime"
    monitor = root / "monitors/file"
    episodes = [make_prime_episode(step, score) for score in (0, 1) for step in (1, 2)]
    stream = monitor / "traces" / name
    write_jsonl(stream, [*episodes, make_prime_episode(2, 1, "eval")])
    write_jsonl(monitor / "traces/stream.index.jsonl", [{"line": 1, "reward": 9}])
    write_jsonl(monitor / "traces/annotations/trainer/00000.jsonl", [{"version": 1}])
    write_jsonl(monitor / "metrics.jsonl", [{"step": s, "optim/grad_norm": 2.0} for s in (1, 2)])
    for process in ("trainer", "orchestrator"):
        (root / f"{process}.log").write_text("Starting\n")
    if name.endswith(".zst"):
        stream.write_bytes(pa.compress(stream.read_bytes(), "zstd", asbytes=True))
        if sys.version_info < (3, 14):
            with pytest.raises(Exception, match="zstd -d"):
                imported([root])
            return
    run = imported([root])

    assert (run.curve("reward"), run.curve("eval_reward")) == ({1: 0.25, 2: 0.25}, {2: 0.5})
    assert (run.curve("grad_norm"), run.curve("response_length")) == ({1: 2, 2: 2},) * 2
    assert get_column(run, "response") == ["4"] * 4


def test_areal_groups_keep_their_raw_reward_and_generated_length(imported, tmp_path):
    segments = [("prompt", 2, "2+2?"), ("gen", 3, "call"), ("context", 50, "4"), ("gen", 1, "4")]
    record = AREAL | {"seqlen": 56, "head_version": 1}
    record["segments"] = [dict(zip(("role", "len", "text"), s, strict=True)) for s in segments]
    rows = [
        record | {"tail_version": version, "original_reward": raw, "reward": raw - 0.75}
        for version, raw in ((1, 1.0), (1, 1.0), (2, 1.0), (2, 0.0))
    ]
    write_jsonl(tmp_path / "areal/rollout/2/7.jsonl", rows)
    run = imported([tmp_path / "areal"])

    assert (run.curve("reward"), run.curve("response_length")) == ({3: 0.75}, {3: 4})
    assert get_column(run, "size", "groups") == [4]


def test_areal_prompt_files_do_not_count_towards_the_file_limit(imported, tmp_path, monkeypatch):
    monkeypatch.setattr(file_discovery, "_MAX_ENTRIES", 3)
    for task_id in range(5):
        write_jsonl(tmp_path / f"areal/rollout/2/{task_id}.jsonl", [AREAL | {"task_id": task_id}])

    assert len(imported([tmp_path / "areal"]).rows("FROM groups")) == 5


def test_tinker_staleness_and_tool_episodes(imported):
    first = {"assistant_content": "Adding.", "tool_call_0": "add(2, 2)", "tool_result_0": "4"}
    steps = [{"ac_len": 2, "logs": turn} for turn in (first, {"assistant_content": "It is 4"})]
    run = imported(
        logs.format_jsonl([TINKER | {"steps": steps, "sampling_client_step": 1}]), "a.jsonl"
    )

    assert run.curve("staleness") == {3: 2}
    assert get_column(run, "response") == ["Adding.\nadd(2, 2)\nIt is 4"]
    assert run.rows("SELECT name, arguments, result FROM tool_calls") == [
        {"name": "add", "arguments": "2, 2", "result": "4"}
    ]


@pytest.mark.parametrize(
    ("path", "record"),
    [
        ("exp_001/train_data_step3.jsonl", NEMO),
        ("iteration_000003/train_rollout_summaries.jsonl", TINKER),
        ("token_exports/step_3/rank_0.jsonl", PRIME | {"advantages": [0.5] * 4}),
    ],
)
def test_trainer_output_directory_is_read(imported, tmp_path, path, record):
    write_jsonl(tmp_path / "job" / path, [record])
    write_jsonl(tmp_path / "job" / path.replace("3", "4"), [record | {"step": 4, "iteration": 4}])

    assert get_column(imported([tmp_path / "job"]), "step") == [3, 4]


@pytest.mark.parametrize(
    ("config", "kl", "signal"),
    [
        ({"kl_in_reward": True}, 3.0, "kl"),
        ({"advantage_estimator": "rloo"}, 3.0, "kl"),
        ({}, -3.0, "kl"),
        ({"advantage_estimator": "rloo", "kl_in_reward": False}, 0.1, "kl_token"),
    ],
)
def test_ms_swift_kl_in_the_reward_is_summed_k1(imported, tmp_path, config, kl, signal):
    extra = {"memory(GiB)": 5.0, "train_speed(iter/s)": 0.1, "kl": kl}
    rows = [logs.trl_record(step) | extra | {"step": step} for step in (1, 2)]
    write_jsonl(tmp_path / "swift/logging.jsonl", rows)
    (tmp_path / "swift/args.json").write_text(json.dumps(config | {"beta": 0.04}))
    run = imported([tmp_path / "swift"])

    assert run.signals().keys() & {"kl", "kl_token"} == {signal}
    assert run.info().config["kl"]["estimator"] == ("k1" if signal == "kl" else "k3")


@pytest.mark.parametrize(
    ("extra", "log"),
    [
        ({"hardness": [72] * 4}, None),
        ({"num_tokens": [72.0] * 4}, None),
        ({"confidence": [3.0, 90.0, 70.0, 5.0]}, None),
        ({"hardness": [72.0] * 4}, {"rewards/format/mean": 0.25}),
    ],
)
def test_trl_extra_columns_are_not_rewards(imported, tmp_path, extra, log):
    table = {"step": [1] * 4, "prompt": ["a", "a", "b", "b"], "completion": list("wxyz")}
    table |= {"accuracy": [1.0, 0.0, 1.0, 0.0], "format": [0.25] * 4, **extra}
    paths = [tmp_path / "completions_00001.parquet"]
    pq.write_table(pa.table(table | {"advantage": [0.7, -0.7] * 2}), paths[0])
    if log:
        paths.append(tmp_path / "train.log")
        paths[1].write_text(logs.make_trl_log([1], **log))
    run = imported(paths)

    assert get_column(run, "reward") == [0.25, 0.25, 1.25, 1.25]
    assert set(get_column(run, "name", "reward_components")) == {"accuracy", "format"}


def test_trl_reward_weights_apply_to_its_completions(imported, tmp_path):
    row = {"step": 1, "prompt": "a", "completion": "x", "accuracy": 1.0, "format": 1.0}
    write_jsonl(tmp_path / "completions.jsonl", [row])
    (tmp_path / "config.yaml").write_text("reward_weights: [2, 0.5]")
    run = imported([tmp_path / "config.yaml", tmp_path / "completions.jsonl"])

    assert get_column(run, "reward") == [2.5]


def test_trl_evaluation_sets_are_averaged(imported):
    history = [logs.trl_record(step) | {"step": step} for step in (1, 2)]
    history += [
        {"step": 2, "epoch": 0.002, f"eval_{name}_reward": value, f"eval_{name}_reward_std": 9}
        for name, value in (("math", 0.25), ("code", 0.75))
    ]
    run = imported(json.dumps({"log_history": history}), "trainer_state.json")

    assert run.curve("eval_reward") == {2: 0.5}


def test_verl_bypass_mode_mismatch_is_mapped(imported):
    run = imported(logs.make_verl_log([1, 2], actor__rollout_corr__kl=0.3))

    assert run.curve("sampler_gap") == pytest.approx({1: 60, 2: 60})


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_csv_dumps_keep_the_whitespace_of_their_text(imported, quoting):
    responses, buffer = [" 4 ", "4\n\n", "  ", "a \n b\t"], io.StringIO()
    rows = [(1, 0.5, "Q: ", response) for response in responses]
    csv.writer(buffer, quoting=quoting).writerows([("step", "reward", "prompt", "response"), *rows])
    run = imported(buffer.getvalue(), "dump.csv")

    assert get_column(run, "response") == sorted(responses)
    assert get_column(run, "prompt") == ["Q: "] * 4
