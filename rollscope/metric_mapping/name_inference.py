"""Inference of signals from the words in metric names, for trainers that have no mapping."""

import re
from collections.abc import Iterable

_STOP_WORDS = {
    *("mean", "avg", "average", "train", "training", "batch", "all", "overall", "total", "current"),
    *("cur", "peak", "used", "usage", "allocated", "alloc"),
    *("env", "episode", "ep", "rollout", "rollouts", "actor", "policy", "rl", "ppo", "grpo", "the"),
    *("metrics", "metric", "stats", "objective", "optim", "charts", "losses", "value", "raw", "of"),
}
_VALIDATION_WORDS = {"val", "valid", "validation", "eval", "evaluation", "test", "dev", "heldout"}
_SYNONYMS = {
    **dict.fromkeys(("rewards", "rew", "r"), "reward"),
    **dict.fromkeys(("scores",), "score"),
    **dict.fromkeys(("acc", "correct", "correctness", "em"), "accuracy"),
    **dict.fromkeys(("len", "lengths", "tokens"), "length"),
    **dict.fromkeys(("gb", "gib", "mb", "mib"), "memory"),
    **dict.fromkeys(("rss", "ram", "cpu"), "host"),
    **dict.fromkeys(("cuda", "vram"), "gpu"),
    **dict.fromkeys(("completion", "completions", "gen", "generation", "generated"), "response"),
    **dict.fromkeys(("output", "resp", "responses", "seq", "sequence"), "response"),
    **dict.fromkeys(("divergence", "dist"), "div"),
    **dict.fromkeys(("gradient", "gradients"), "grad"),
    **dict.fromkeys(("frac", "ratio", "rate"), "fraction"),
    **dict.fromkeys(("stddev", "stdev", "sd"), "std"),
    **dict.fromkeys(("seconds", "sec", "secs", "s", "duration"), "time"),
    **dict.fromkeys(("truncation", "clipped"), "truncated"),
    **{"returns": "return", "mem": "memory", "ent": "entropy", "adv": "advantage"},
}
_SCORES = ("reward", "score", "return", "success fraction", "accuracy", "success", "pass fraction")
# Each signal's names, most specific first, without stop words. Word order is ignored.
_NAMES = {
    "reward": (
        *_SCORES,
        "step reward",
        "final reward",
        "win fraction",
        "accuracy fraction",
        "pass 1",
    ),
    "reward_std": ("reward std", "score std", "reward std dev"),
    "reward_min": ("reward min", "score min"),
    "reward_max": ("reward max", "score max"),
    "group_reward_std": ("group reward std", "group std"),
    "zero_advantage_fraction": ("zero std fraction", "zero variance fraction", "zvf"),
    "kl_token": ("kl", "kl div", "kl loss", "kl ref", "kl per token", "kl div loss", "kl to ref"),
    "approx_kl_old": ("approx kl", "approxkl"),
    "grad_norm": ("grad norm", "gradnorm", "gnorm", "grad"),
    "entropy": ("entropy", "token entropy"),
    "response_length": ("response length", "length", "num response length", "length per turn"),
    "truncated_fraction": ("truncated fraction", "truncated", "response truncated fraction"),
    "loss": ("loss",),
    "value_loss": ("vf loss", "critic loss", "v loss"),
    "clip_fraction": ("clip fraction", "clipfrac"),
    "lr": ("lr", "learning fraction"),
    "step_seconds": ("step time", "time per step", "iter time"),
    "rollout_seconds": ("response time",),
    "host_memory_bytes": ("host memory",),
    "peak_gpu_memory_bytes": ("gpu memory", "max gpu memory"),
}
_LOSS_QUALIFIERS = {"value_loss": "value", "policy_loss": "policy"}
_COMPONENT_NAME = re.compile(
    r"(?:(?:mean|avg)[_ ])?(?:rewards?[_/])?(?:correct(?:ness)?|acc(?:uracy)?|format|fmt)"
    r"(?:[_ ](?:rate|reward|score))?",
    re.I,
)
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*|\d+")


def infer_signals(names: Iterable[str]) -> dict[str, str]:
    """Return the best-matching one of `names` for each signal."""
    by_words: dict[frozenset[str], str] = {}
    inferred_signals = {}
    for name in sorted(names, key=len):
        words = [word.lower() for word in _WORDS.findall(name)]
        if "loss" in words and (signal := _infer_loss_signal(words)):
            inferred_signals.setdefault(signal, name)
        elif not _is_count(words) and (
            parse_memory_unit(name) or "memory" not in _normalize_words(words)
        ):
            by_words.setdefault(_normalize_words(words), name)
    validation_names = (
        f"eval {score}" for score in (*_SCORES, "pass 1", "exact match", "reward score")
    )
    for signal, options in (_NAMES | {"eval_reward": validation_names}).items():
        keys = (frozenset(option.split()) for option in options)
        if name := next((by_words[key] for key in keys if key in by_words), None):
            inferred_signals.setdefault(signal, name)
    return inferred_signals


def parse_memory_unit(name: str) -> int | None:
    unit = re.search(r"(?i)(?<![a-z])([gm])i?b(?![a-z])", name)
    return unit and {"g": 2**30, "m": 2**20}[unit[1].lower()]


def infer_reward_components(names: Iterable[str]) -> dict[str, str]:
    """Return the `names` that are reward components, such as format_reward, by signal."""
    return {f"reward/{name}": name for name in names if _COMPONENT_NAME.fullmatch(name)}


def _is_count(words: list[str]) -> bool:
    return words == ["tokens"] or ("total" in words and bool({"tokens", "time"} & {*words}))


def _normalize_words(words: list[str]) -> frozenset[str]:
    normalized = (
        "eval" if word in _VALIDATION_WORDS else _SYNONYMS.get(word, word) for word in words
    )
    return frozenset(normalized) - _STOP_WORDS


def _infer_loss_signal(words: list[str]) -> str | None:
    """Return the loss signal that `words` name.

    Next to `loss`, a stop word such as `value` is significant.
    """
    others = set(words) - {"loss"}
    return next((s for s, word in _LOSS_QUALIFIERS.items() if word in others <= _STOP_WORDS), None)
