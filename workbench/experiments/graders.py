"""Whether the control and fix runs were scored by the same reward function."""

import ast
import contextlib
import hashlib
import math
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollscope import InputError
from rollscope_core.code_snapshot import load_snapshot
from rollscope_core.mixture_keys import get_base_key
from store import Run
from trainer.config import get_last_launch

_SCORES = """
    SELECT hash(r.prompt, r.response, g.answer) AS text_hash,
           min(reward) AS low, max(reward) AS high
    FROM rollouts r LEFT JOIN groups g USING (step, group_id)
    WHERE isfinite(reward) AND response IS NOT NULL AND step BETWEEN $1 + 1 AND $1 + 20
    GROUP BY ALL LIMIT 200000"""
_MIN_SHARED_RESPONSES = 20
"""Identical responses with equal rewards that show two graders to be the same."""
_NATIVE_REWARD_KEYS = ("reward.function", "task.name")


@dataclass(frozen=True)
class GraderEvidence:
    """What a run records about its reward function."""

    scores: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    """The lowest and highest reward of each distinct prompt and response of its first steps."""
    code_hash: str | None = None
    """A hash of the reward function's source code."""
    evaluation_code_hash: str | None = None
    """The same for `eval.reward`, or its name if the run has no snapshot of it."""
    command: Sequence[str] = ()


def read_grader_evidence(
    run: Run, start_step: int, component_names: Collection[str]
) -> GraderEvidence:
    """`component_names` are the reward's components, which TRL names after its functions."""
    info, launch = run.info(), get_last_launch(run)
    scores = {
        row["text_hash"]: (row["low"], row["high"]) for row in run.rows(_SCORES, [start_step])
    }
    if info.source == "rollscope":
        ids = launch.get("code_snapshots") or {}
        evaluator = info.config.get("eval", {}).get("reward")
        key = next((key for key in _NATIVE_REWARD_KEYS if key in ids), None)
        evaluation_hash = evaluator and f"{evaluator} {ids.get('eval.reward', '')}"
        keys = [k for k in sorted(ids) if k == key or k != get_base_key(k) in _NATIVE_REWARD_KEYS]
        return GraderEvidence(scores, " ".join(ids[k] for k in keys) or None, evaluation_hash)
    code_hash = repr(sorted(launch["scripts"].values())) if launch.get("scripts") else None
    if snapshot_id := launch.get("code_snapshot"):
        with contextlib.suppress(InputError):
            files = load_snapshot(run.path, snapshot_id).contents
            sources = [content for name, content in files.items() if name.endswith(".py")]
            code_hash = _hash_definitions(sources, {*component_names, "compute_score"})
    return GraderEvidence(scores, code_hash, command=launch.get("command") or ())


def find_grader_difference(
    control: Sequence[GraderEvidence],
    fix: Sequence[GraderEvidence],
    changed_settings: Iterable[tuple[str, Any]],
) -> str | None:
    """Return why the two sides may have different graders, if they may.

    `changed_settings` has the key and each value of the settings that differ between any runs.
    """
    control_scores, fix_scores = _merge_scores(control), _merge_scores(fix)
    # A grader that gives one text several rewards is noisy, and its rewards show nothing.
    pairs = [(control_scores[key], fix_scores[key]) for key in control_scores.keys() & fix_scores]
    is_noisy = any(
        not _is_equal(*scores) for scores in (*control_scores.values(), *fix_scores.values())
    )
    mismatches = [(a[0], b[0]) for a, b in pairs if not _is_equal(a[0], b[0])]
    if mismatches and not is_noisy:
        control_reward, fix_reward = min(mismatches)
        return (
            f"Its reward function differs: {len(mismatches):,} of {len(pairs):,} "
            f"identical responses get different rewards, such as {fix_reward:.3g} "
            f"against {control_reward:.3g}"
        )
    hashes = [{run.code_hash for run in side} - {None} for side in (control, fix)]
    if all(hashes) and hashes[0] != hashes[1]:
        return "Its reward code differs from the controls'"
    if len(pairs) >= _MIN_SHARED_RESPONSES and not mismatches:
        return None
    changed_keys = list(changed_settings)
    if differing_arguments := [
        w for w in list_command_differences(control, fix) if not _is_setting(w, changed_keys)
    ]:
        return (
            f"Its command differs in {shlex.join(differing_arguments[:4])}, which may "
            "change the reward"
        )
    return None


def list_command_differences(
    control: Sequence[GraderEvidence], fix: Sequence[GraderEvidence]
) -> list[str]:
    """Return the words that every command of one side has, and no command of the other."""
    sides = [[set(run.command) for run in side if run.command] for side in (control, fix)]
    if not all(sides):
        return []
    return [
        word
        for side, other_side in (sides, sides[::-1])
        for word in sorted(set.intersection(*side) - set.union(*other_side))
    ]


def _is_setting(word: str, changed_settings: Sequence[tuple[str, Any]]) -> bool:
    """Whether a word of a command is the name or the value of one of `changed_settings`."""
    name, _, value = word.lstrip("-+").partition("=")
    for key, setting in changed_settings:
        if name.replace("-", "_") in (key, key.rpartition(".")[2]) or (value or word) == str(
            setting
        ):
            return True
        with contextlib.suppress(TypeError, ValueError):
            if float(value or word) == float(setting):
                return True
    return False


def _merge_scores(side: Sequence[GraderEvidence]) -> dict[int, tuple[float, float]]:
    merged_scores: dict[int, tuple[float, float]] = {}
    for run in side:
        for key, (low, high) in run.scores.items():
            earlier_low, earlier_high = merged_scores.get(key, (low, high))
            merged_scores[key] = min(low, earlier_low), max(high, earlier_high)
    return merged_scores


def _is_equal(first: float, second: float) -> bool:
    return math.isclose(
        first, second, rel_tol=1e-3, abs_tol=1e-4
    )  # A reward model rounds by batch.


def _hash_definitions(sources: Sequence[bytes], names: Collection[str]) -> str:
    """Hash the definitions of `names` and of all that they refer to, ignoring their formatting."""
    definitions: dict[str, list[ast.stmt]] = {}
    for source in sources:
        with contextlib.suppress(SyntaxError, ValueError):
            for node in ast.walk(module := ast.parse(source)):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    definitions.setdefault(node.name, []).append(node)
            for node in module.body:
                if isinstance(node, ast.Assign | ast.AnnAssign):
                    for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                        definitions.setdefault(ast.unparse(target), []).append(node)
    pending, visited_names = [name for name in names if name in definitions], set[str]()
    while pending:
        visited_names.add(name := pending.pop())
        for node in (child for root in definitions[name] for child in ast.walk(root)):
            referenced_name = getattr(node, "id", None) or getattr(node, "attr", None)
            if referenced_name in definitions and referenced_name not in visited_names:
                pending.append(referenced_name)
    dumps = sorted(ast.dump(node) for name in visited_names for node in definitions[name])
    return hashlib.sha256("".join(dumps).encode()).hexdigest()
