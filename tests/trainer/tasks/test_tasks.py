"""Rewards: the verifier, the classifier and users' own functions."""

import math

import pytest
import torch

from trainer.config import build_config
from trainer.tasks import arithmetic
from trainer.tasks.code_loader import CodeLoader
from trainer.tasks.factory import build_task
from trainer.tasks.reward_input import RewardInput, RewardResult
from trainer.tasks.rewards import RewardFunction


def build_samples(*responses):
    return [RewardInput("The film was", text, "7", {"level": 2}, "stop") for text in responses]


@pytest.mark.parametrize(
    ("response", "answer", "correct"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7 is wrong; it is 8", "7", 0),
        ("So $1,234.50 in all", "She pays 2*3=<<2*3=6>>6.\n#### 1234.5", 1),
        ("#### 18\nThat took 3 steps", "#### 18", 1),
        (r"\boxed{\frac{1}{2}} of 10", "0.5", 1),
        (r"\boxed{x^{2} + 1}", r"so \boxed{x^{2}+1}.", 1),
        (r"\boxed{\text{yes}}", r"\boxed{\text{no}}", 0),
        ("#### Step 3\nSo it is 18", "18", 1),
        ("It is -3", "-3", 1),
        ("10-3", "-3", 0),
        ("1,2,3", "3", 0),  # A list of candidates is no answer.
        (r"\boxed{90^\circ}", "90", 1),
        (r"90^\circ", "90", 1),
        ("x+1", "1+x", 1),
        (r"\boxed{x+1}", "1+x", 1),
        (r"\boxed{x+1}", "1", 0),
        (r"\boxed{2x}", "2", 0),
        (r"\boxed{3+4}", "4", 0),
        (r"\boxed{x = 5}", "5", 1),
        (r"\boxed{12 \text{ cm}}", "12", 1),
        (r"It is \sqrt{2}", "2", 0),
        (r"So 5^2 = 25", "25", 1),
        (r"\boxed{\frac{\sqrt{\frac{1}{4}}}{\sin{\frac{\pi}{2}}}}", "0.5", 1),
        ("<answer>[1, 2]</answer> of 3", "[1, 2]", 1),
        ("<answer>12</answer> I checked it 2 times", "12", 1),
        ("<answer>12</answer> I checked it 2 times", "2", 0),
        ("#### 1. Add them\nSo it is 18", "18", 1),
        ("It drops to \N{MINUS SIGN}5.", "-5", 1),
        ("It drops to \N{MINUS SIGN}5.", "5", 0),
        ("The answer is 42, since 6 times 7.", "42", 1),
        ("Final answer: 72 clips (in 2 months)", "72", 1),
        ("The answer is not 42.", "42", 0),
        ("It is 5!", "5", 1),
        (r"\boxed{5!}", "5", 0),
        (r"\boxed{5 \text{ million}}", "5", 0),
        (r"\boxed{1\frac{4}{5}}", "9/5", 1),
        (r"\boxed{\text{(C)}}", "C", 1),
        (r"\boxed{\frac{1}{2^{99}}}", r"\frac{1}{2^{98}}", 0),
        (r"\boxed{3} or \boxed{4}", "4", 0),
        (r"<think>maybe \boxed{7}</think> The answer is 8.", "8", 1),
        ("1/0", "7", 0),
        ("9" * 5000, "7", 0),
        ("no idea", "0", 0),
    ],
)
def test_verifier(response, answer, correct):
    assert arithmetic.reward(response, answer)["reward"] == correct


def test_generated_problems_are_distinct_and_right():
    problems = {
        row["question"]: row["answer"] for row in arithmetic.ArithmeticProblems(largest=5)()
    }
    assert len(problems) == len(arithmetic.ArithmeticProblems(largest=5)()) == 3 * 10
    assert problems["What is 4 * 3?"] == "12"
    assert problems["What is 5 - 2?"] == "3"


@pytest.mark.parametrize("output", ["logit", "probability", "label"])
@pytest.mark.long
def test_classifier_scores_positive_text_higher(output, tmp_path):
    task = build_task(
        build_config({"reward.output": output}),
        torch.device("cpu"),
        CodeLoader(tmp_path).load_setting,
    )
    praise, blame, long = task.reward(build_samples(" wonderful", " a dull mess", " awful" * 900))
    assert praise.reward > 0.9 and blame.reward < 0.1 and long.reward < 0.1


def test_reward_receives_named_arguments():
    def reward(response, answer, row):
        return {"right": response == answer, "level": row["level"] / 10}

    assert RewardFunction(reward, "")(build_samples("7")) == [
        RewardResult(1.2, {"right": 1, "level": 0.2})
    ]


def test_one_failure_does_not_affect_batch():
    function = RewardFunction(lambda responses: [float(text) for text in responses], "")
    good, error_outcome, nan = function(build_samples("2", "x", "nan"))
    assert good == RewardResult(2.0)
    assert error_outcome.reward is None and error_outcome.error.startswith("ValueError")
    assert math.isnan(nan.reward) and nan.error


@pytest.mark.parametrize("result", [None, {}, "text", [1, 2]])
def test_non_numeric_reward_is_an_error(result):
    (outcome,) = RewardFunction(lambda: result, "")(build_samples(""))
    assert outcome.reward is None and outcome.error


def test_reward_that_exits_is_failure():
    def reward():
        raise SystemExit(0)

    (outcome,) = RewardFunction(reward, "")(build_samples(""))
    assert outcome.reward is None and "SystemExit: 0 (test_tasks.py, line" in outcome.error


def test_reward_loads_from_file(tmp_path):
    (tmp_path / "mine.py").write_text("def score(response):\n    return len(response)\n")
    config = build_config({"reward.function": "mine.py:score"})
    assert build_task(config, torch.device("cpu"), CodeLoader(tmp_path).load_setting).reward(
        build_samples("abc")
    ) == [RewardResult(3)]
