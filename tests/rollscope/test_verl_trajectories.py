"""verl's trajectories as rollouts, on a stub of its TransferQueue."""

import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from rollscope.rollout_parser import parse_rollout


class _CharacterTokenizer:
    eos_token_id = 0

    def __call__(self, text, **_):
        return SimpleNamespace(input_ids=list(text.encode()))

    def decode(self, ids, **_):
        return bytes(ids).decode()


@pytest.fixture
def read_episode(monkeypatch):
    def read_outputs(*outputs, correction=None):
        def get_fields(select_fields, **_):
            names = outputs[0].keys() & set(select_fields)
            return {name: [output[name] for output in outputs] for name in names}

        monkeypatch.setitem(sys.modules, "transfer_queue", SimpleNamespace(kv_batch_get=get_fields))
        monkeypatch.delitem(sys.modules, "rollscope.verl.batches", raising=False)
        config = SimpleNamespace(
            algorithm={"rollout_correction": correction},
            actor_rollout_ref=SimpleNamespace(rollout=SimpleNamespace(response_length=64)),
        )
        trainer = SimpleNamespace(tokenizer=_CharacterTokenizer(), config=config)
        reader = importlib.import_module("rollscope.verl.batches").TrajectoryReader(trainer)
        tags = {f"uid_0_{index}": {} for index in range(len(outputs))}
        (fields,) = reader.read_rollouts(tags, "train")
        return parse_rollout(fields, 0)[1].rollouts[0]

    return read_outputs


def _build_output(prompt, response):
    """Capital letters in `response` are tool output."""
    mask = np.array([not character.isupper() for character in response], int)
    prompts, responses = (np.array(list(text.encode())) for text in (prompt, response))
    return {"prompts": prompts, "responses": responses, "loss_mask": mask, "response_mask": mask}


@pytest.mark.parametrize("next_prompt", ["q><think>hm</think>aBcAGAIN", "q|aBcAGAIN"])
def test_outputs_are_merged_and_tool_output_is_an_observation(read_episode, next_prompt):
    first = _build_output("q>", "<think>hm</think>aBc")
    rollout = read_episode(first, _build_output(next_prompt, "d"))

    assert rollout.response == "<think>hm</think>acd"
    assert [(turn.reasoning, turn.action, turn.observation) for turn in rollout.turns] == [
        ("hm", "a", "B"),
        (None, "c", "AGAIN"),
        (None, "d", None),
    ]


def test_rejected_token_has_weight_zero_and_is_not_an_observation(read_episode):
    output = _build_output("q", "ab") | {"response_mask": np.array([1, 0])}
    output |= dict.fromkeys(("rollout_log_probs", "old_log_probs", "advantages"), np.zeros(2))
    output["rollout_is_weights"] = np.array([0.5, 2.0])
    rollout = read_episode(output, correction={"rollout_rs": "token_k1"})

    assert rollout.importance_weight.tolist() == [0.5, 0] and not rollout.turns
