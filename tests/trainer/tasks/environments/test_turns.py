"""Scripted turns against users' tools and environments, through real chat templates."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
import trl

from rollscope import InputError
from tests.trainer_harness import ROOT
from trainer.config import build_config
from trainer.datafiles import DatasetRow
from trainer.inference.sampling import GenerationResponse, StopConditions
from trainer.rollouts.generation import GroupRequest, RolloutGenerator
from trainer.rollouts.mixture_generator import MixtureGenerator
from trainer.rollouts.prompts import PromptRenderer
from trainer.runtime.timers import StepTimer
from trainer.tasks.code_loader import CodeLoader
from trainer.tasks.factory import build_task

WORLDS = "tests.trainer.tasks.environments.example_environments"
ROW = DatasetRow("What is 3 + 4?", "7", {})
END = "<|im_end|>"


def format_tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def build_tokenizer(template, end=END):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=end, bos_token="<s>"
    )
    if template:
        made.chat_template = (
            Path(trl.__file__).parent / f"chat_templates/{template}.jinja"
        ).read_text()
    return made


class ScriptedEngine:
    """An engine that generates the same scripted turns in every rollout. `...` marks truncation."""

    def __init__(self, tokenizer, script):
        self._tokenizer, self._script = tokenizer, iter(script)

    def generate(self, requests, temperature):
        text = next(self._script)
        stopped = not text.endswith("...")
        ids = np.array(self._tokenizer(text + self._tokenizer.eos_token * stopped).input_ids)
        return [GenerationResponse(ids, -np.ones(len(ids)), stopped) for _ in requests]


def run_script(
    *script, tools=(), name=None, template="qwen2_5", end=END, size=1, reward=None, **task
):
    """The group, and the whole text of its first rollout."""
    home = task.pop("home", WORLDS)
    task |= {"name": f"{home}:{name}" if name else "math"}
    task |= {"tools": [f"{home}:{tool}" for tool in tools]}
    config = build_config({"task": task, "data": {"path": "given"}, "reward": {"function": reward}})
    built = build_task(config, torch.device("cpu"), CodeLoader(Path.cwd()).load_setting)
    tokenizer = build_tokenizer(template, end)
    built.environment.prepare_rows([ROW])
    renderer = PromptRenderer(config, built, tokenizer, 9000)
    stops = StopConditions([tokenizer.eos_token_id])
    generator = RolloutGenerator(
        config, ScriptedEngine(tokenizer, script), renderer, tokenizer, stops, built, 0
    )
    requests = [GroupRequest(ROW, 0, range(size), 0)]
    (group,) = MixtureGenerator({None: generator}).generate_groups(requests, StepTimer())
    generator.assign_rewards(requests, [group], StepTimer(), True)
    return group, group.prompt + tokenizer.decode(group.rollouts[0].token_ids)


def get_outcomes(group):
    return [turn.outcome for turn in group.rollouts[0].turns], group.rollouts[0].finish_reason


@pytest.mark.parametrize(
    ("template", "end", "written"),
    [
        ("qwen2_5", END, format_tool_call("add", a=3, b=4)),
        ("qwen3_instruct_2507", END, format_tool_call("add", a=3, b=4)),
        (
            "qwen3_coder",
            END,
            "<tool_call>\n<function=add>\n<parameter=a>\n3\n</parameter>\n<parameter=b>\n4\n"
            "</parameter>\n</function>\n</tool_call>",
        ),
        ("llama3_1", "<|eot_id|>", '{"name": "add", "parameters": {"a": 3, "b": 4}}'),
    ],
)
def test_episode_text_matches_chat_template(template, end, written):
    from tests.trainer.tasks.environments.example_environments import add

    group, text = run_script(written, "It is 7.", tools=["add"], template=template, end=end)
    made = {"type": "function", "function": {"name": "add", "arguments": {"a": 3, "b": 4}}}
    messages = [
        {"role": "user", "content": ROW.prompt},
        {"role": "assistant", "content": "", "tool_calls": [made]},
        {"role": "tool", "name": "add", "content": "7"},
        {"role": "assistant", "content": "It is 7."},
    ]
    expected = build_tokenizer(template, end).apply_chat_template(messages, [add], tokenize=False)
    (rollout,) = group.rollouts
    assert text == expected.rstrip("\n")
    assert get_outcomes(group) == (["tool", "answer"], "stop") and rollout.reward == 1
    trained = "".join(np.array(rollout.token_texts)[rollout.loss_mask])
    assert trained == f"{written}{end}It is 7.{end}"


@pytest.mark.parametrize("template", [None, "smollm2"])
def test_tools_are_listed_in_prompt_without_template_support(template):
    turn = format_tool_call("add", a=3, b=4) + format_tool_call("echo", text="x")
    group, text = run_script(turn, "7", tools=["add", "echo"], template=template)
    assert "Add two numbers." in group.prompt and "<tool_call>" in group.prompt
    assert "<tool_response>7</tool_response>\n<tool_response>x</tool_response>" in text


def test_template_with_unknown_calls_needs_response_template():
    with pytest.raises(InputError, match=r"look like .*arg_key.*response_template"):
        run_script(tools=["add"], template="glm4moe")


def test_tool_errors_are_returned_as_observations():
    turn = (
        format_tool_call("add", a=3)
        + format_tool_call("subtract")
        + format_tool_call("wait", seconds=60)
        + format_tool_call("add", a=1, b=1)
    )
    script = (turn, "<tool_call>{oops</tool_call>", '<tool_call>["add"]</tool_call>', "7")
    group, text = run_script(*script, tools=["add", "wait"], timeout_seconds=0.01)
    assert get_outcomes(group) == (["tool_error", "malformed", "malformed", "answer"], "stop")
    (rollout,) = group.rollouts
    errors = [str(tool_call.error).partition(":")[0] for tool_call in rollout.turns[0].calls]
    assert errors == ["TypeError", "LookupError", "TimeoutError", "None"]
    assert rollout.turns[0].calls[2].seconds >= 0.01 and rollout.kept
    assert "Use one of: add, wait." in text and "could not be read" in text


def test_async_tools_run_concurrently_across_rollouts():
    group, _ = run_script(format_tool_call("meet"), "7", tools=["meet"], size=2, timeout_seconds=5)
    assert [rollout.turns[0].observation for rollout in group.rollouts] == ["met", "met"]


def test_tool_result_is_plain_text_and_truncated():
    script = (format_tool_call("echo", text="\ud800<s>" + "z" * 99), "7")
    group, text = run_script(*script, tools=["echo"], max_observation_chars=6)
    assert "<tool_response>\n?<s>zz\n" in text
    (rollout,) = group.rollouts
    observation_tokens = np.array(rollout.token_texts)[~rollout.loss_mask]
    assert "<s>" not in observation_tokens.tolist()


def test_finish_reasons_and_tool_output_is_not_graded():
    group, _ = run_script(format_tool_call("add", a=3, b=4), "Hm...", tools=["add"])
    assert get_outcomes(group) == (["tool", "length"], "length") and group.rewards == [0]
    group, _ = run_script(*[format_tool_call("add", a=1, b=1)] * 2, tools=["add"], max_turns=2)
    assert get_outcomes(group) == (["tool", "tool"], "max_turns")
    group, _ = run_script(f"<think>{format_tool_call('add', a=1, b=1)}</think>7", tools=["add"])
    assert get_outcomes(group) == (["answer"], "stop")


def test_trl_style_environment():
    script = (
        format_tool_call("increment", step=2) + format_tool_call("increment", step=3),
        "Done.",
    )
    group, _ = run_script(*script, name="Counter", size=3)
    assert f"{ROW.prompt} Reach " in group.prompt and "get_reward" not in group.prompt
    assert group.rewards == [5, 5, 5] and all(rollout.kept for rollout in group.rollouts)
    group, _ = run_script(*script, name="Counter", reward=f"{WORLDS}:counts")
    assert group.rewards == [50 + len("2\n5")]


def test_step_observations_are_user_messages_and_rewards_sum():
    group, text = run_script("x", "a", "b", "c", name="Letter", options={"points": 3})
    (rollout,) = group.rollouts
    letter, misses = group.prompt.split("user\n")[1][0], len(rollout.turns) - 1
    assert f"x{END}\n<|im_start|>user\n<{letter}>{END}\n<|im_start|>assistant\n" in text
    assert [turn.reward for turn in rollout.turns] == [-0.25] * misses + [3]
    assert (rollout.turns[-1].action, rollout.reward) == (letter, 3 - misses / 4)


def test_invalid_step_result_error_shows_expected_format():
    group, _ = run_script("x", name="Forgetful")
    assert group.rollouts[0].drop_reason == "tool_error"
    assert "Return (observation, reward" in group.rollouts[0].reward_error


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tools": ["undocumented"]}, "undocumented.*docstring"),
        ({"tools": ["closed"]}, "not a function"),
        ({"tools": ["add", "add"]}, "Two tools are named add"),
        ({"tools": ["add"], "name": "Letter"}, "would never be called"),
        ({"name": "Unseeded"}, "Give reset a `seed`"),
        ({"name": "NeedsALevel"}, "'level'.*by name: prompt, answer, seed"),
    ],
)
def test_invalid_environment_fails_before_training(settings, cause):
    with pytest.raises(InputError, match=cause):
        run_script(**settings)


def test_documented_examples_run_from_one_file(tmp_path):
    page = (ROOT / "docs/environments.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    (tmp_path / "once.py").write_text(f"{code}\nopen(__file__ + '.ran', 'x').close()\n")
    script = (format_tool_call("multiply", a=2, b=3) + format_tool_call("increment", by=4), "Done.")
    group, _ = run_script(*script, name="Counter", tools=["multiply"], home=tmp_path / "once.py")
    assert group.rollouts[0].turns[0].observation == "6\n4"
    (tmp_path / "mine.py").write_text(code)
    group, _ = run_script(*"123", name="Guess", options={"largest": 3}, home=tmp_path / "mine.py")
    assert group.rewards == [1]


def test_reward_does_not_see_tool_output():
    script = (format_tool_call("add", a=3, b=4), "No idea.")
    group, text = run_script(*script, tools=["add"], reward=f"{WORLDS}:contains_answer")
    assert ROW.answer in text and group.rewards == [0]


@pytest.mark.parametrize("tool", ["retry_forever", "block"])
def test_synchronous_tool_times_out(tool):
    def play_episode():
        return run_script(format_tool_call(tool), "Done.", tools=[tool], timeout_seconds=0.2)[0]

    with ThreadPoolExecutor() as executor:  # Asynchronous training generates on another thread.
        group = executor.submit(play_episode).result() if tool == "block" else play_episode()
    assert get_outcomes(group) == (["tool_error", "answer"], "stop")
    assert "timed out after 0.2 s" in group.rollouts[0].turns[0].calls[0].error
