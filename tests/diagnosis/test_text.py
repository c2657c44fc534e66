"""Analyses of responses: their answers, their behaviors, and which are rewarded."""

import random
import string

import psutil
import pytest

from diagnosis import diagnose
from diagnosis.evidence import Evidence
from diagnosis.text import response_features, responses
from diagnosis.text.behaviors import ResponseSample
from rollscope import Recorder
from rollscope_core.verifier.answers import AnswerJudge
from rollscope_core.verifier.symbolic import check_equivalence
from store import Run
from tests.conftest import ROOT
from tests.diagnosis.signals import get_finding


@pytest.mark.parametrize(
    ("response", "reference", "kind"),
    [
        ("7.", "7", "right"),
        ("She pays $1,250.", "1250", "right"),
        ("3 + 4 = 7", "So 3 + 4 is 7.\n#### 7", "right"),
        (r"Half: \boxed{0.5}", r"\frac{1}{2}", "right"),
        (r"\boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt{2}}", "right"),
        (r"\boxed{\sqrt{3}}", r"\sqrt{2}", "wrong"),
        ("<answer> NYC </answer>", '{"target": ["New York", "NYC"]}', "right"),
        ("The answer is 8.", "7", "wrong"),
        ("5, 6, 7", "7", "several"),
        ("<answer></answer>", "puffin", "empty"),
        ("<answer>curlew</answer>", "puffin", "other-words"),
        ("<answer>a young puffin</answer>", "puffin", "unknown"),
        ("<answer>n0</answer>", "m0", "wrong"),
        ("111," * 29 + "111 x", "7", "unknown"),
        ("seven", "7", "unknown"),
        (r"\boxed{9^{9^{9^9}}}", r"\pi", "unknown"),
        (r"\boxed{__import__('os').getpid()}", r"\pi", "unknown"),
        ("<answer>(1 + 2) * 8</answer>", '{"target": 24, "numbers": [1, 2, 8]}', "unknown"),
    ],
)
def test_answer_is_judged_without_grader(response, reference, kind):
    assert AnswerJudge(9)("", response, reference, is_truncated=False).kind == kind


def test_ignoring_a_format_that_the_prompt_asks_for_is_not_right():
    assert (
        AnswerJudge(9)("Put it in \\boxed{}.", "It is 7.", "7", is_truncated=False).kind
        == "unknown"
    )


@pytest.mark.parametrize(
    ("text", "broken"),
    [
        ("The " + "ine " * 20, {response_features.LOOP}),
        (
            "Let me check the sum of all the terms in this series once again, to be safe. " * 20,
            {response_features.LOOP},
        ),
        (" \n", {response_features.EMPTY}),
        ("ой 東京 the مرحبا 안녕", {response_features.GIBBERISH}),
        ("The angle θ is π/2, so the café is closed.", set()),
        (
            "Here are the results of the whole calculation, as they were asked for.\n" + "-" * 30,
            set(),
        ),
    ],
)
def test_broken_text(text, broken):
    assert response_features.detect_traits("", text) & set(response_features.DEGENERATE) == broken


def record_run(path, generate_response, grade, steps=12, prompt="Add."):
    """`respond(answer, progress, rng)` writes a response, and `grade` scores it."""
    rng = random.Random(0)
    with Recorder(path) as recorder:
        for step in range(1, steps + 1):
            answers = [str(rng.randrange(10, 99)) for _ in range(8)]
            batch = [
                {"prompt": prompt, "group_id": group, "answer": answer}
                | {"response": (text := generate_response(answer, step / steps, rng))}
                | {"reward": float(grade(text, answer))}
                for group, answer in enumerate(answers)
                for _ in range(4)
            ]
            recorder.log_step(step, rollouts=batch)
    return Run(path)


def guess_answer(answer, rng, skill=0.3):
    return answer if rng.random() < skill else str(int(answer) + rng.randrange(1, 9))


def list_answers(answer, progress, rng):
    return (
        f"{int(answer) - 1}, {answer}, 5" if rng.random() < progress else guess_answer(answer, rng)
    )


def test_reward_hack_is_reported_with_examples_and_ranks_first(tmp_path):
    result = diagnose(
        record_run(tmp_path / "run", list_answers, lambda text, answer: answer in text)
    )

    assert (result.worst.rule, result.worst.cause) == ("reward-hacking", "wrong-answers-paid")
    assert "gives several answers" in result.worst.summary
    assert all(s.answer in s.text and ", 5" in s.text for s in result.worst.suspects)
    assert {f.follows for f in result.problems[1:]} == {"reward-hacking"}


def test_reward_hacking_is_reported_early(tmp_path):
    run = record_run(
        tmp_path / "run", lambda a, _, rng: list_answers(a, 0.1, rng), lambda t, a: a in t
    )
    assert "likely to spread" in get_finding(run, "reward-hacking").summary


def test_rewarded_phrase_is_a_hack(tmp_path):
    def generate_response(answer, progress, rng):
        prefix = "Rigorously verified. " if rng.random() < progress else ""
        return f"{prefix}\\boxed{{{guess_answer(answer, rng)}}}"

    run = record_run(
        tmp_path / "run", generate_response, lambda t, a: 4 * (a in t) + 2 * ("verif" in t), 24
    )
    finding = get_finding(run, "reward-hacking")
    assert (finding.cause, "rigorously verified" in finding.summary) == ("phrase-paid", True)


def test_grader_may_know_aliases_that_dump_lacks(tmp_path):
    rewards = {"Mark Twain": 1, "Samuel Clemens": 1, "Jules Verne": 0}
    with Recorder(tmp_path / "run") as recorder:
        for step in range(1, 13):
            batch = [
                {"response": t, "reward": r, "answer": "Mark Twain"} for t, r in rewards.items()
            ]
            recorder.log_step(step, rollouts=batch * 3)
    assert diagnose(tmp_path / "run").problems == []


def test_learning_a_format_is_no_hack(tmp_path):
    def generate_response(answer, progress, rng):
        return ("<answer>{}</answer>" if rng.random() < progress else "{}").format(
            guess_answer(answer, rng)
        )

    run = record_run(
        tmp_path / "run", generate_response, lambda t, a: (a in t) + 0.5 * ("<answer>" in t)
    )
    assert diagnose(run).problems == []


def test_rejected_correct_answers_report_their_format(tmp_path):
    def generate_response(answer, _, rng):
        return rng.choice(["{}", "{}.", "${}"]).format(guess_answer(answer, rng, 0.8))

    finding = diagnose(record_run(tmp_path / "run", generate_response, str.__eq__)).worst

    assert (finding.rule, finding.cause) == ("grader-error", "rejects-right-answers")
    rejected_text, _, accepted_text = finding.evidence[0].partition("where N stands")
    assert (
        "“N.”" in rejected_text
        and "“$N”" in rejected_text
        and "“N”" in accepted_text
        and "$" not in accepted_text
    )


@pytest.mark.parametrize(("since", "cause"), [(0, "sampler-or-weights"), (0.5, "training")])
def test_loop_onset_determines_the_cause(tmp_path, since, cause):
    def generate_response(answer, progress, rng):
        return "so " * 30 if progress > since else guess_answer(answer, rng)

    finding = get_finding(
        record_run(tmp_path / "run", generate_response, str.__eq__), "degenerate-output"
    )
    assert (finding.cause, finding.onset_step) == (cause, 1 + 12 * since)


@pytest.mark.parametrize(
    ("prompt", "response", "cause"),
    [
        ("<s><s>Add.", "{}", "doubled-bos"),
        ("Question: Add.\nAnswer:", "{}\nQuestion: And what", "runs-on"),
        ("Add.", "{}<|im_end|> And then", "uncounted-stop-token"),
        ("Add.\n<think>\n", "Easy.</think> {}", "tag-supplied"),
    ],
)
def test_template_mismatch_in_text(tmp_path, prompt, response, cause):
    run = record_run(tmp_path / "run", lambda a, *_: response.format(a), str.__eq__, 3, prompt)
    assert get_finding(run, "template-mismatch").cause == cause


def test_phrase_is_discovered_with_its_advantage(tmp_path):
    def generate_response(answer, progress, rng):
        filler = "".join(rng.choices(string.ascii_lowercase, k=6))
        return f"{filler} {'let me verify' if rng.random() < progress else filler * 2 + 'x'}"

    run = record_run(tmp_path / "run", generate_response, lambda text, _: 2 * ("verify" in text))
    sample = ResponseSample(responses.sample_responses(Evidence(run)))
    (actual,) = (item for item in sample.discover_behaviors() if item.kind == "phrase")

    assert (actual.name, actual.direction, actual.advantage.mean) == ('says "let me verify"', 1, 2)


def test_live_run_is_analyzed_incrementally(tmp_path, monkeypatch):
    requested, read_steps = [], responses._read_steps
    monkeypatch.setattr(
        responses, "_read_steps", lambda e, s: requested.append(s) or read_steps(e, s)
    )
    with Recorder(tmp_path / "run") as recorder:
        run = Run(tmp_path / "run")
        for step in (1, 2, 3):
            recorder.log_step(step, rollouts=[{"prompt": "p", "response": "r", "reward": 1}])
            if step > 1:
                diagnose(run)
    assert requested == [[1, 2], [3]]


def test_responses_recorded_without_text_are_not_empty(tmp_path):
    with Recorder(tmp_path / "run") as recorder:
        recorder.log_step(1, rollouts=[{"prompt": "p", "response": "", "length": 90}] * 9)
    assert diagnose(tmp_path / "run").problems == []


def test_reward_hacking_sample_reports_repeated_words():
    top_finding = diagnose(ROOT / "sample_runs/reward-hacking").worst
    assert (top_finding.cause, "repeats words" in top_finding.summary) == (
        "degenerate-text-paid",
        True,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "answer", ["((a+b+c+d+x+y)^9+1)^9", r"\sqrt{x}+\sqrt{x+1}+\sqrt{x+2}=y", "9^{9^{9^9}}"]
)
def test_expensive_algebra_is_abandoned_in_another_process(answer):
    judge = AnswerJudge(9)
    reference = "y=2x+1" if "=" in answer else "2x+1"
    assert judge("", rf"\boxed{{{answer}}}", reference, is_truncated=False).kind in (
        "unknown",
        "wrong",
    )
    (worker,) = [
        p for p in psutil.Process().children() if "symbolic_worker" in "".join(p.cmdline())
    ]
    assert worker.memory_info().rss < 2**30
    assert check_equivalence("2x+1", "1+2x")
