"""A scripted run of a search agent."""

import numpy as np

from rollscope.records import Group, RetrievedPassage, StepRecord, ToolCall, Turn
from tests.records import make_rollout, write_run
from tests.workbench.stores import MARKUP

READ = 100
"""Tokens in an observation."""


def make_episode(rollout_id, version, seconds=1.0, ending="answer"):
    """Return an episode: a malformed turn, a search whose second passage is gold, then `ending`."""
    passages = [
        RetrievedPassage(
            f"who {MARKUP}", 1, "p7", 0.91, 0.25, "Decoy", f"Nothing. {MARKUP}", False
        ),
        RetrievedPassage(
            f"who {MARKUP}", 2, "p3", 0.85, 0.25, MARKUP, "Ada was born in London.", True
        ),
    ]
    turns = [
        Turn("hmm", "malformed", 3, version, seconds, "No action.", -0.1),
        Turn("search[who]", "search", 3 + READ, version, seconds, "…", 0.0, passages),
        Turn("finish[London]", ending, 3, version + 1, seconds),
    ]
    generated_texts = [["hmm"], ["search[", "who", "]"], ["finish[", "London", "]"]]
    observation_texts = [["No", " action."], [" word"] * READ, []]
    texts = [
        text for a, b in zip(generated_texts, observation_texts, strict=True) for text in a + b
    ]
    is_observation = np.array([text in ("No", " action.", " word") for text in texts])
    logp = -np.arange(len(texts)) / 100
    return make_rollout(
        rollout_id,
        token_ids=np.arange(len(texts)),
        token_texts=texts,
        response="".join(texts),
        roles=np.where(is_observation, "observation", "generated").tolist(),
        loss_mask=~is_observation,
        logp_sampler=logp,
        logp_old=logp,
        logp_ref=2 * logp,
        finish_reason="stop" if ending == "answer" else ending,
        policy_version=version,
        turns=turns,
        generation_seconds=3.0,
        tool_seconds=1.0,
        reward_seconds=0.5,
        queue_seconds=2.0,
    )


def make_step_record(step):
    first, version = 100 * step, max(0, step - 3)
    failed_episode = make_episode(first + 3, version, 2.0, "timeout")
    failed_episode.reward = None
    failed_episode.reward_error = "No answer."
    failed_episode.drop_reason = "tool_error"
    failed_episode.turns[-1].calls = [
        ToolCall(f"tool {MARKUP}", f"[{MARKUP}]", None, f"Oh {MARKUP}", 0.5)
    ]
    members = [make_episode(first, version), make_episode(first + 1, version, 5.0)]
    groups = [
        Group(10 * step, "q1", "Where was Ada born?", [1], members, "London"),
        Group(
            10 * step + 1,
            "q2",
            "And Alan?",
            [1],
            [make_episode(first + 2, version), failed_episode],
        ),
    ]
    held_out = [Group(9, "held", "Held", [1], [make_episode(9, step)])] if step == 4 else []
    timings = {"wait": 16.0 if step == 3 else 8.0, "reward": 2.0, "update": 3.0, "reference": 1.0}
    timings |= {"sync": 0.5, MARKUP: 0.25}
    return StepRecord(step, groups, held_out, signals={"step_seconds": 15.0}, timings=timings)


def write_agent_run(path):
    return write_run(
        path, [StepRecord(0, timings={"other": 60.0}), *map(make_step_record, range(1, 5))]
    )
