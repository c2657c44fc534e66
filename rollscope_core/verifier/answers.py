"""Whether a response gives the reference answer. The math task and the diagnosis share this."""

import contextlib
import json
import math
import re
from fractions import Fraction
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from rollscope_core.verifier.symbolic import check_equivalence

AnswerKind = Literal["right", "wrong", "other-words", "empty", "several", "unknown"]
"""An `other-words` answer is probably wrong, but may be an alias of the reference."""

_BOX = r"\\boxed\s*\{(" + r"(?:[^{}]|\{" * 6 + r"[^{}]*+" + r"\})*+" * 6 + r")\}"
# `####` marks an answer before a number or on the last line. Elsewhere it is a Markdown heading.
_MARKED = re.compile(
    rf"{_BOX}|<answer>\s*(?!search\[)(?:finish\[)?([^<]{{0,300}}?)\s*</answer>"
    r"|(?<!#)####(?!#)(?=[ *$\\-]*\d++(?!\. +[A-Z])|[^\n#]*+\s*+$)([^\n#]*)"
)
_STATED = re.compile(r"(?i)\banswer(?: is:?|:) *\**([^\n]{1,80}?)\**(?:[.!](?:\s|$)|\n|$)")
_NUMBER = r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/\d+)?"
_NUMBERS = re.compile(_NUMBER)
_LIST = re.compile(rf"(?>{_NUMBER})(?:(?>\s*[,;]\s*|\s+)(?:(?:or|and)\s+)?(?>{_NUMBER}))+[\s.,;]*$")
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_MIXED_NUMBER = re.compile(r"(?<![\w.^{/])(\d{1,9}) ?\\[dt]?frac\{(\d{1,9})\}\{(\d{1,9})\}")
_REASONING = re.compile(r"^.*</think>(?=\s*\S)", re.DOTALL)
_EXPLANATION = re.compile(
    r"(?<=[\w$%}]),? (?:since|because|which|as|so|\((?:in|for|after|per)) .*", re.I
)
_ALTERNATIVE = re.compile(r"[\s$,]*(?:\\text\{ *)?or\b[\s$}]*")
_QUALIFIER = re.compile(r"\bnot [\d-]|\d (?:thousand|million|billion|trillion)\b")
"""Words that change the value of a number."""
_DECORATION = re.compile(r"\\left|\\right|(?<!\\)\\[,;! ]|\\?[$%]|\^\{?\\circ\}?|\*\*")
_TEXT = re.compile(r"\\(?:text|mathrm|textbf)\{([^{}]*)\}")
_ARTICLES = {"a", "an", "the"}
# Only on plain algebra does a mismatch in math-verify show that an answer is wrong.
_ALGEBRA = re.compile(
    r"(?:[\d\s+\-*/=(){}\[\],]|(?<=\d)\.|[a-z](?![a-z]{2}|\d)|\^(?:\d|\{-?\d\})(?![\d^])"
    r"|\\(?:[dt]?frac|sqrt|pi|cdot|times|infty|pm|cup))+"
)
_MARKS = {"\\boxed": "\\boxed{", "####": "####", "<answer>": "<answer>"}
_MAX_LABEL_LENGTH = 2
"""A reference of up to this many characters, such as a choice's letter, has no aliases."""
_MAX_REFERENCE_LENGTH, _BRIEF_WORDS, _MAX_POWERS = 80, 12, 2
_MAX_EXPRESSION_LENGTH = 500
_OPERATOR_OR_VARIABLE = re.compile(r"[+*=(]|[\w)] ?[-/] ?[a-z(]|\w ?- ?\d|\d[a-z](?![a-z])")


class AnswerVerdict(NamedTuple):
    kind: AnswerKind
    shape: str = ""
    """The answer's format, with N in place of the answer, such as `$N.`"""


class AnswerJudge:
    """Only the first `algebra_checks` answers that need it are compared by math-verify.

    One comparison that exceeds the time or memory limit uses up that budget.
    """

    def __init__(self, algebra_checks: float = math.inf) -> None:
        self._checks_left = algebra_checks

    def __call__(
        self, prompt: str, response: str, reference: str | None, is_truncated: bool
    ) -> AnswerVerdict:
        if not (references := _parse_references(reference or "")):
            return AnswerVerdict("unknown")
        verdict = self.compare_with(response.strip(), references, is_truncated)
        # A correct answer that ignores the format requested in the prompt may be rightly rejected.
        requested_marks = [mark for word, mark in _MARKS.items() if word in prompt]
        if (
            verdict.kind == "right"
            and requested_marks
            and not any(mark in response for mark in requested_marks)
        ):
            return AnswerVerdict("unknown")
        return verdict

    def compare_with(
        self, text: str, references: tuple[str, ...], is_truncated: bool
    ) -> AnswerVerdict:
        if not text:
            return AnswerVerdict("empty")
        text = _REASONING.sub("", text).strip()
        if _normalize_answer(text) in map(_normalize_answer, references):
            return AnswerVerdict("right", _describe_format(text, references))
        if answer_matches := list(_MARKED.finditer(text)) or list(_STATED.finditer(text))[-1:]:
            answers = list(map(_get_marked_answer, answer_matches))
            if answer_matches[-1].re is _STATED:
                answers = [_EXPLANATION.sub("", answers[-1]).removesuffix("!")]
            if len(set(map(_normalize_answer, answers))) > 2 or _offers_alternatives(
                text, answer_matches
            ):
                return AnswerVerdict("several")
            kind = self._compare_answer(answers[-1], references, explicit=True)
            return AnswerVerdict(kind, _describe_format(answer_matches[-1][0], references))
        if is_truncated and len(text.split()) > _BRIEF_WORDS:
            return AnswerVerdict("unknown")
        return AnswerVerdict(
            self._compare_answer(text.rstrip("!"), references, explicit=False),
            _describe_format(text, references),
        )

    def _compare_answer(
        self, answer: str, references: tuple[str, ...], explicit: bool
    ) -> AnswerKind:
        normalized = _normalize_answer(answer)
        expected = [_normalize_answer(reference) for reference in references]
        if normalized in expected or (len(expected[0]) == 1 and normalized == f"({expected[0]})"):
            return "right"
        if not any(character.isalnum() for character in normalized):
            return "empty"
        value = _parse_number(expected[0])
        if value is not None and _QUALIFIER.search(normalized[-30:]):
            return "unknown"
        if value is not None and not _is_expression(normalized, explicit):
            return _compare_numbers(normalized, value, explicit)
        is_math = all(re.search(r"[\d\\+^=]", text) for text in (normalized, expected[0]))
        is_algebra = _is_algebra(normalized) and _is_algebra(expected[0])
        is_candidate = is_algebra or (explicit and re.search(r"[\\^]", normalized + expected[0]))
        if is_math and is_candidate and len(normalized) <= _MAX_EXPRESSION_LENGTH:
            if self._checks_left < 1:
                return "unknown"
            is_equivalent = check_equivalence(expected[0], normalized)
            self._checks_left = 0 if is_equivalent is None else self._checks_left - 1
            if is_equivalent:
                return "right"
            return "wrong" if explicit and is_algebra and is_equivalent is False else "unknown"
        if not explicit and len(normalized.split()) > _BRIEF_WORDS:
            return "unknown"
        words = set(re.findall(r"\w+", normalized)) - _ARTICLES
        has_common_word = any(words.intersection(re.findall(r"\w+", item)) for item in expected)
        if has_common_word or "\\" in normalized + expected[0]:
            return "unknown"
        return (
            "wrong"
            if len(expected[0]) <= _MAX_LABEL_LENGTH or expected[0] == "yes"
            else "other-words"
        )


def verify_answer(response: str, reference: str) -> AnswerKind:
    """Judge `response` for a reward, with no budget of algebra checks."""
    if not (references := _parse_references(reference, _MAX_EXPRESSION_LENGTH)):
        raise ValueError(f"the problem has no usable reference answer: {reference[:80]!r}")
    return AnswerJudge().compare_with(response.strip(), references, is_truncated=False).kind


def has_answer(response: str) -> bool:
    """Whether `response` has a marked answer or a number."""
    return bool(_MARKED.search(response) or _NUMBERS.search(response))


def _compare_numbers(text: str, value: Fraction, explicit: bool) -> AnswerKind:
    numbers = [_parse_number(number) for number in _NUMBERS.findall(text[-300:])]
    list_match = _LIST.search(text[-120:])
    if list_match and len(set(map(_parse_number, _NUMBERS.findall(list_match[0])))) > 1:
        return "several"
    if not numbers or numbers[-1] is None:
        return "unknown"  # It may be spelled out.
    if numbers[-1] == value:
        return "right"
    is_close = abs(numbers[-1] - value) < abs(value) / 200 and numbers[-1].denominator > 1
    is_mentioned = value in numbers[-3:] or (value in numbers and not explicit)
    return (
        "unknown"
        if is_close or is_mentioned or value in (numbers[-1] * 100, numbers[-1] / 100)
        else "wrong"
    )


@lru_cache(maxsize=2**12)
def _parse_references(reference: str, max_length: int = _MAX_REFERENCE_LENGTH) -> tuple[str, ...]:
    """Parse `reference`: a worked solution yields its marked answer, and a list its aliases."""
    parsed: Any = reference
    with contextlib.suppress(ValueError, RecursionError):
        parsed = json.loads(reference) if reference.startswith(("[", '{"')) else reference
    if isinstance(parsed, dict):  # With other entries, it describes the problem, not its answer.
        parsed = parsed.get("target") if len(parsed) == 1 else None
    elif isinstance(parsed, list) and not all(isinstance(item, str) for item in parsed):
        parsed = reference
    texts = [
        item for item in (parsed if isinstance(parsed, list) else [parsed]) if item is not None
    ]
    answers = []
    for text in map(str, texts):
        answer_matches = list(_MARKED.finditer(text))
        answers.append(_get_marked_answer(answer_matches[-1]) if answer_matches else text.strip())
    return tuple(text for text in answers if 0 < len(text) <= max_length)


def _normalize_answer(text: str) -> str:
    text = _MIXED_NUMBER.sub(
        lambda match: f"{int(match[1]) * int(match[3]) + int(match[2])}/{match[3]}",
        text.replace("\N{MINUS SIGN}", "-"),
    )
    text = _FRACTION.sub(r"\1/\2", _TEXT.sub(r" \1", _DECORATION.sub("", text)))
    text = " ".join(text.replace("{,}", ",").lower().split()).rstrip(" .")
    return text if re.search(r"\d!$", text) else text.rstrip(" .!")  # A factorial stays.


def _parse_number(text: str) -> Fraction | None:
    with contextlib.suppress(ValueError, ZeroDivisionError):
        if len(text) < _MAX_REFERENCE_LENGTH and _NUMBERS.fullmatch(text):
            return Fraction(text.replace(",", ""))
    return None


def _describe_format(text: str, references: tuple[str, ...]) -> str:
    """Return the answer in `text` with its adjacent punctuation, or else the end of `text`."""
    for reference in references:
        signs = rf"((?:\\boxed\{{|<answer>|#### )?\s?[^\w\s]{{0,3}}){re.escape(reference)}"
        if matches := re.findall(rf"{signs}(\s?[^\w\s<]{{0,3}}(?:</answer>)?)", text[-200:], re.I):
            return "N".join(matches[-1]).strip()
    return re.sub(r"\d+", "N", text[-30:])


def _is_algebra(text: str) -> bool:
    short = len(text) <= _MAX_REFERENCE_LENGTH and text.count("^") <= _MAX_POWERS
    return short and bool(re.search(r"[\d\\]", text) and _ALGEBRA.fullmatch(text))


def _is_expression(text: str, explicit: bool) -> bool:
    """Whether the last number in `text` is part of an expression, as in `x+1` or `\\sqrt{2}`."""
    if explicit:
        return bool(
            re.search(r"[\\^]|\d!$", text)
            or (_is_algebra(text) and _OPERATOR_OR_VARIABLE.search(text))
        )
    numeric_words = [word for word in text[-300:].split() if re.search(r"\d", word)]
    return bool(numeric_words and re.search(r"\\[a-z]|\^", numeric_words[-1].rpartition("=")[2]))


def _offers_alternatives(text: str, marks: list[re.Match[str]]) -> bool:
    """Whether the last two marked answers differ and are joined by "or"."""
    return (
        len(marks) > 1
        and _normalize_answer(_get_marked_answer(marks[-2]))
        != _normalize_answer(_get_marked_answer(marks[-1]))
        and bool(_ALTERNATIVE.fullmatch(text, marks[-2].end(), marks[-1].start()))
    )


def _get_marked_answer(match: re.Match[str]) -> str:
    answer = "".join(filter(None, match.groups())).strip()
    return answer.removesuffix("]") if "finish[" in match[0] else answer
