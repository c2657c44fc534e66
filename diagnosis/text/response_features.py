"""Traits of a single response: loops, gibberish, formats, language and phrases."""

import re
import unicodedata
import zlib
from collections import Counter
from functools import lru_cache

LOOP, GIBBERISH, EMPTY = "loops", "is gibberish", "is empty"
REPEATS, EMPTY_ANSWER, SEVERAL = "repeats words", "gives an empty answer", "gives several answers"
TRUNCATED, OTHER_SCRIPT = "is truncated", "switches to another script"
DEGENERATE = (LOOP, GIBBERISH, EMPTY)
"""The traits that are undesirable in any task."""

_FORMATS = {
    "boxes its answer": r"\\boxed\{",
    "uses answer tags": r"<answer>",
    "uses think tags": r"</(?:think|reasoning)>",
    "has a code block": r"```",
    "has a list or headings": r"(?m)^\s*(?:[-*#]+|\d+\.) \S",
    "calls a tool": r"<tool_call>|<search>|<action>|search\[",
    EMPTY_ANSWER: r"\\boxed\{\s*\}|<answer>\s*</answer>",
}
_COMPILED = {name: re.compile(pattern) for name, pattern in _FORMATS.items()}
_TAGS = re.compile(r"</?\w{1,20}>|\\[a-z]+")
_WORD = re.compile(r"[^\W\d_]+(?:'[a-z]+)?")
_COMMON = re.compile(
    r"that|this|with|have|from|were|they|what|when|will|there|their|which|would|about|been|very"
    r"|more|than|then|also|some|into|each|because|number|answer"
)
_LOOP_CHARACTERS, _MAX_PERIOD, _MIN_REPETITIONS = 24, 40, 5
_LONG_TEXT, _LOOP_COMPRESSION = 600, 0.12
_SHORT_WORDS, _MIXED_SCRIPTS, _UNREADABLE = 40, 3, 0.1
_MAX_PHRASE_WORDS = 3


def detect_traits(prompt: str, text: str) -> set[str]:
    """Return the traits of `text`, which the model generated for `prompt`."""
    if not (text := text.strip()):
        return {EMPTY}
    formats = {name for name, pattern in _COMPILED.items() if pattern.search(text)}
    scripts = _detect_scripts(text) - _detect_scripts(prompt)
    is_unreadable = text.count("\ufffd") > max(2, _UNREADABLE * len(text))
    checks = {
        LOOP: _ends_in_loop(text),
        REPEATS: _repeats_words(prompt, text),
        GIBBERISH: is_unreadable or len(scripts) >= _MIXED_SCRIPTS,
        OTHER_SCRIPT: bool(scripts),
    }
    return formats | {name for name, present in checks.items() if present}


def extract_phrases(text: str) -> set[str]:
    """Return the lowercase word n-grams of `text`, for n up to 3."""
    words = _WORD.findall(_TAGS.sub(" ", text).lower())
    runs = (
        zip(*(words[i:] for i in range(n)), strict=False) for n in range(2, _MAX_PHRASE_WORDS + 1)
    )
    return {*words, *(" ".join(run) for size in runs for run in size)}


def is_informative(phrase: str) -> bool:
    """Return False if `phrase` is a single short or common word, such as "and"."""
    return " " in phrase or (len(phrase) > 3 and not _COMMON.fullmatch(phrase))


def _ends_in_loop(text: str) -> bool:
    """Return whether `text` ends in a repeating substring or a highly compressible suffix."""
    for period in range(1, _MAX_PERIOD + 1):
        size = max(_LOOP_CHARACTERS, _MIN_REPETITIONS * period)
        if len(text) >= size and text[period - size :] == text[-size:-period]:
            return (
                len(text) < 3 * size or any(map(str.isalnum, text[-period:])) or _is_long_run(text)
            )
    end = text[-2 * _LONG_TEXT :].encode(errors="replace")
    return len(end) >= _LONG_TEXT and len(zlib.compress(end, 1)) < _LOOP_COMPRESSION * len(end)


def _is_long_run(text: str) -> bool:
    """Return whether the second half of `text` is only punctuation, unlike a closing separator."""
    return not any(map(str.isalnum, text[len(text) // 2 :]))


def _repeats_words(prompt: str, text: str) -> bool:
    """Return whether a short `text` repeats a content word, or a long one half of its 5-grams."""
    words = _WORD.findall(_TAGS.sub(" ", text).lower())
    if len(words) > _SHORT_WORDS:
        runs = list(zip(words, words[1:], words[2:], words[3:], words[4:], strict=False))
        return 2 * len(set(runs)) < len(runs)
    counts, prompt_text = Counter(word for word in words if len(word) > 3), prompt.lower()
    return any(
        n > 1 and w not in prompt_text and not _COMMON.fullmatch(w) for w, n in counts.items()
    )


def _detect_scripts(text: str) -> set[str]:
    return set() if text.isascii() else set(map(_get_script, set(text))) - {""}


@lru_cache(maxsize=2**14)
def _get_script(character: str) -> str:
    """Return the script of `character`, or "" for Latin, Greek and mathematical letters."""
    name = unicodedata.name(character, "").partition(" ")[0] if character.isalpha() else ""
    if name in ("HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC"):
        return "CJK"
    script_names = (
        "CJK",
        "CYRILLIC",
        "ARABIC",
        "HEBREW",
        "THAI",
        "HANGUL",
        "DEVANAGARI",
        "BENGALI",
    )
    return (
        name
        if name in (*script_names, "TAMIL", "GEORGIAN", "ARMENIAN", "KHMER", "ETHIOPIC")
        else ""
    )
