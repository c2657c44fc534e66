"""Trainer-specific dump layouts. The records follow each trainer's source."""

import pytest

from tests.workbench.importers import logs

NEMO = {
    "content": [["2+2?", "It is 4", "Environment: correct"]],
    "rewards": [1.0],
    "token_ids": [[9, 8, 5, 6, 0]],
    "token_loss_mask": [[0, 0, 1, 1, 0]],
    "sample_loss_mask": [1.0],
    "advantages": [[0.5] * 5],
    "generation_logprobs": [[0, 0, -1.0, -2.0, 0]],
    "prev_logprobs": [[0, 0, -1.5, -2.0, 0]],
    "idx": 0,
}
PRIME = {
    "step": 3,
    "token_ids": [9, 8, 5, 6],
    "loss_mask": [False, False, True, True],
    "inference_logprobs": [0, 0, -1.0, -2.0],
    "trainer_logprobs": [0, 0, -1.5, -2.0],
}
TINKER = {"iteration": 3, "group_idx": 0, "traj_idx": 0, "total_reward": 1.0}
TINKER["steps"] = [{"ac_len": 2, "logs": {"response": "It is 4"}, "metrics": {"correct": 1}}]
AREAL = {"task_id": 7, "seqlen": 4, "prompt_len": 2, "head_version": 2, "tail_version": 2}
AREAL |= {"reward": 1.0, "prompt": "2+2?", "completion": "It is 4"}


@pytest.mark.parametrize(
    ("name", "record", "text", "reward", "gap"),
    [
        ("train_data_step3.jsonl", NEMO, "It is 4", 1, 0.5),
        ("rank_0.jsonl", PRIME, "", None, 0.5),
        ("train_rollout_summaries.jsonl", TINKER, "It is 4", 1, None),
        ("7.jsonl", AREAL, "It is 4", 1, None),
    ],
)
def test_each_layout(imported, name, record, text, reward, gap):
    run = imported(logs.format_jsonl([record]), name)
    (row,) = run.rows("SELECT step, response, reward, response_tokens, sampler_gap FROM rollouts")

    assert list(row.values()) == [3, text, reward, 2, gap]
    assert [r["token_id"] for r in run.rows("FROM tokens ORDER BY position")] == [5, 6] * bool(gap)


def test_printed_responses_join_their_step_and_give_no_signal(imported):
    def format_printed(n):
        return (
            f"{'-' * 20} Question:\nWhy? \nAnswer:\n{n} \nResponse:\nIt is\n{n} \nExtracted:\n{n}\n"
        )

    run = imported("".join(format_printed(step) + logs.make_trl_log([step]) for step in (1, 2)))

    assert [tuple(r.values()) for r in run.rows("SELECT step, response FROM rollouts")] == [
        (1, "It is\n1"),
        (2, "It is\n2"),
    ]
    assert run.signals().keys() == imported(logs.make_trl_log([1, 2])).signals().keys()


@pytest.mark.parametrize(
    ("name", "rollouts"),
    [("trl-tes.csv.gz", 160), ("trl-vav.csv.gz", 64), ("verl-agent-webshop.json.gz", 32)],
)
def test_real_dumps(shared, imported, name, rollouts):
    run = imported([shared / "field-logs/dumps" / name])
    assert len(run.rows("FROM rollouts WHERE length(response) > 0")) == rollouts
