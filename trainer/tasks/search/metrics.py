"""Exact match, F1 and gold passages, as HotpotQA and RAGEN define them."""

import ast
import contextlib
import html
import json
import re
import string
from collections import Counter
from collections.abc import Mapping
from typing import Any

from rollscope_core.readers.rows import normalize_column_name
from trainer.datafiles import DatasetRow
from trainer.retrieval import Passage

_ARTICLES = re.compile(r"\b(a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_EXACT_MATCH_ONLY = {"yes", "no", "noanswer"}


def normalize_answer(text: str) -> str:
    return " ".join(_ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def parse_references(answer: str) -> list[str]:
    """Return the accepted answers in `answer`, which may be a serialized list."""
    parsed = parse_collection(answer)
    return [str(item) for item in parsed] if parsed and isinstance(parsed, list) else [answer]


def parse_collection(cell: str) -> list[Any] | dict[Any, Any] | None:
    """Parse `cell` as a JSON or Python list or mapping, or return None."""
    if cell[:1] in "[{" and len(cell) < 1e5:
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(
                ValueError, SyntaxError, TypeError, RecursionError, MemoryError
            ):
                value = parse(cell)
                return value if isinstance(value, list | dict) else None
    return None


def score_answer(
    prediction: str, answers: list[str], f1_threshold: float
) -> tuple[float, bool, float]:
    """Return `(reward, is_exact_match, best_f1)` of `prediction`."""
    normalized_prediction = normalize_answer(prediction)
    expected = [normalize_answer(answer) for answer in answers]
    if normalized_prediction in expected:
        return 1.0, True, 1.0
    f1 = max(_compute_f1(normalized_prediction, answer) for answer in expected)
    return f1 if f1 >= f1_threshold else 0.0, False, f1


def _compute_f1(predicted: str, expected: str) -> float:
    if predicted in _EXACT_MATCH_ONLY or expected in _EXACT_MATCH_ONLY:
        return 0.0
    first, second = Counter(predicted.split()), Counter(expected.split())
    overlap_count = (first & second).total()
    return 2 * overlap_count / (first.total() + second.total()) if overlap_count else 0.0


def get_gold_titles(row: DatasetRow) -> list[str]:
    """Return the titles in `row`'s `gold_titles`, or in HotpotQA's `supporting_facts`."""
    fields = {normalize_column_name(str(name)): value for name, value in row.fields.items()}
    parsed = fields.get("gold_titles") or fields.get("supporting_facts") or []
    if isinstance(parsed, str):
        parsed = parse_collection(parsed) or [
            title for title in re.split(r"[;|\n]", parsed) if title.strip()
        ]
    if isinstance(parsed, Mapping):
        parsed = parsed.get("title") or []
    items = parsed if isinstance(parsed, list) else [parsed]
    titles = (item[0] if isinstance(item, list) and item else item for item in items)
    return list(dict.fromkeys(html.unescape(str(title)).strip() for title in titles))


def is_gold(passage: Passage, titles: list[str]) -> bool | None:
    return html.unescape(passage.title).strip() in titles if titles else None
