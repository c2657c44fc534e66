"""Each prompt's pass rate over training, and the prompts whose reference answer looks wrong."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from diagnosis.analyses.groups import MARKED_ANSWER
from rollscope.failures import CORRECTNESS_COMPONENT
from rollscope_core.verifier.answers import verify_answer
from store import Run
from store.read.queries import get_table_prefix

CATEGORIES = {
    "never-solved": "No rollout passed.",
    "forgotten": "The pass rate fell by at least half, beyond sampling noise.",
    "learned": "The pass rate rose by at least half, beyond sampling noise.",
    "sometimes-solved": "Some rollouts passed, with no clear trend.",
    "always-solved": "Every rollout passed.",
}
PROMPT_KEY = "hash(slice, prompt_id, answer, if(row_index NOT NULL, row_id, NULL))"
"""SQL over `groups`. Dataset rows that share a prompt, as an agent's do, are different problems.

Without an index, the other columns may describe a rollout, so they do not count.
"""

_MIN_CHANGE, _MIN_Z = 0.5, 2.5
_MAX_SUSPECT_PASS_RATE, _MIN_AGREEMENT, _MIN_AGREEING_ROLLOUTS, _MIN_HABIT_PROMPTS = (
    0.25,
    0.75,
    4,
    5,
)
_COMPONENTS = """
    SELECT DISTINCT slice, name[8:] AS name FROM slice_signals WHERE starts_with(name, 'reward/')
    UNION SELECT NULL, name[8:] FROM signals WHERE starts_with(name, 'reward/') ORDER BY 2"""
_RANGES = """
    SELECT slice, quantile_disc(reward, [0.05, 0.95]) AS bounds FROM {split}rollouts
    WHERE isfinite(reward) GROUP BY slice ORDER BY slice"""
_VISITS = f"""
    WITH criteria AS (
        SELECT unnest($1::VARCHAR[]) AS slice, unnest($2::VARCHAR[]) AS name,
               unnest($3::DOUBLE[]) AS threshold),
    visits AS (
        SELECT group_id, count(*) AS rollouts, sum(reward) AS reward,
               count_if(coalesce(value > 0.5, reward >= threshold))::BIGINT AS passes
        FROM {{split}}rollouts r JOIN criteria ON r.slice IS NOT DISTINCT FROM criteria.slice
        LEFT JOIN (SELECT rollout_id, name, value FROM {{split}}reward_components
                   WHERE list_contains($2, name) AND isfinite(value)) USING (rollout_id, name)
        WHERE isfinite(reward) AND failure_source IS DISTINCT FROM 'infrastructure' GROUP BY ALL)
    SELECT {PROMPT_KEY} AS key, step, visits.* FROM visits JOIN {{split}}groups USING (group_id)"""
_THIRDS = ("early", "middle", "late")
_DETAILS = f"""
    SELECT {PROMPT_KEY} AS key, prompt_id, slice, row_index, answer, {{prompt}} AS prompt
    FROM {{split}}groups SEMI JOIN (
        SELECT unnest($1::BIGINT[]) AS step, unnest($2::BIGINT[]) AS group_id
    ) USING (step, group_id)"""
_LAST_NUMBER = (
    r"regexp_extract(right(response, 400), '(?s).*(?:^|[^\d.,/-])(-?\d(?:[\d,./]*\d)?)', 1)"
)
_AGREEMENT = rf"""
    WITH candidates AS (SELECT unnest($1::UBIGINT[]) AS key, unnest($2::BIGINT[]) AS from_step),
    answers AS (
        SELECT key, slice, answer, {MARKED_ANSWER} AS marked,
               if(marked = lower(trim(right(response, 400))) AND regexp_matches(answer, '^\W*\d')
                      AND regexp_matches(marked, '[a-z]{{2}}'), {_LAST_NUMBER}, marked) AS given
        FROM (SELECT {PROMPT_KEY} AS key, step, group_id, slice, answer FROM {{split}}groups
              WHERE answer NOT NULL)
        JOIN candidates USING (key)
        JOIN (SELECT step, group_id, response, finish_reason, failure_source FROM {{split}}rollouts)
            USING (step, group_id)
        WHERE step >= from_step AND failure_source IS DISTINCT FROM 'infrastructure')
    SELECT key, slice, answer, given, count(*) AS agreeing,
           agreeing / sum(count(*)) OVER (PARTITION BY key) AS agreement
    FROM answers GROUP BY key, slice, answer, given
    QUALIFY agreeing >= {_MIN_AGREEING_ROLLOUTS} AND agreement >= {_MIN_AGREEMENT}
        AND length(given) BETWEEN 1 AND 100"""
_REFERENCE_COUNTS = f"""
    SELECT slice, lower(trim(answer)) AS given, count(DISTINCT {PROMPT_KEY}) AS prompts
    FROM {{split}}groups WHERE list_contains($1::VARCHAR[], lower(trim(answer))) GROUP BY ALL"""


@dataclass(frozen=True)
class PassCriterion:
    """A rollout of `slice` passes if its `component` exceeds 0.5, or else reaches `threshold`."""

    slice: str | None
    component: str | None
    threshold: float

    def describe(self) -> str:
        if self.component:
            return f"the reward component '{self.component}' exceeds 0.5"
        return f"the reward is at least {self.threshold:.3g}"


@dataclass(frozen=True)
class PromptTable:
    criteria: list[PassCriterion]
    prompts: pd.DataFrame
    """By ascending `pass_rate`, and indexed by `PROMPT_KEY`. `group_id` is the last group's."""
    evaluation: bool


def compute_pass_rates(
    run: Run, evaluation: bool = False, pass_reward: float | None = None
) -> PromptTable:
    """Return each prompt's pass rate and category. Infrastructure failures are not counted.

    `pass_reward` is the lowest passing reward. By default, see `_select_criteria`.
    """
    split = get_table_prefix(evaluation)
    with run.snapshot():
        criteria = _select_criteria(run, split, pass_reward)
        parameters = [
            [getattr(c, n) for c in criteria] for n in ("slice", "component", "threshold")
        ]
        prompts = _aggregate_visits(run.arrow(_VISITS.format(split=split), parameters))
    is_forgotten = _has_risen(prompts, "late", "early") | _has_risen(prompts, "late", "middle")
    conditions = {
        "never-solved": prompts["pass_rate"] == 0,
        "always-solved": prompts["pass_rate"] == 1,
        "forgotten": is_forgotten,
        "learned": _has_risen(prompts, "early", "late"),
    }
    names = list(CATEGORIES)
    codes = np.select(
        list(conditions.values()),
        list(map(names.index, conditions)),
        names.index("sometimes-solved"),
    )
    prompts["category"] = pd.Categorical.from_codes(codes, names)  # pyright: ignore
    for third in _THIRDS:
        prompts[f"{third}_pass_rate"] = prompts.pop(f"{third}_passes") / prompts.pop(
            f"{third}_rollouts"
        )
    return PromptTable(criteria, prompts.drop(columns="middle_pass_rate"), evaluation)


def add_prompt_text(
    run: Run, prompts: pd.DataFrame, evaluation: bool, max_length: int | None = None
) -> pd.DataFrame:
    """Return `prompts` with their `prompt_id`, `slice`, `row_index`, `answer` and `prompt`.

    With `max_length`, `prompt` has only its last characters.
    """
    prompt = f"right(prompt, {int(max_length)})" if max_length else "prompt"
    details = run.query(
        _DETAILS.format(split=get_table_prefix(evaluation), prompt=prompt),
        [prompts["last_step"].tolist(), prompts["group_id"].tolist()],
    )
    return prompts.join(details.set_index("key"))


def find_suspect_labels(run: Run, table: PromptTable) -> pd.DataFrame:
    """Return `agreed_answer` and `agreement` for the prompts whose label may be wrong.

    Such a prompt rarely passes, and its rollouts in the later half of its steps agree on another
    answer. An answer that the policy gives to more prompts than it is correct for is no evidence.
    """
    prompts, split = table.prompts, get_table_prefix(table.evaluation)
    candidates = prompts.loc[prompts["pass_rate"] <= _MAX_SUSPECT_PASS_RATE]
    from_steps = (candidates["first_step"] + candidates["last_step"]) // 2
    with run.snapshot():
        agreed = run.query(
            _AGREEMENT.replace("{split}", split), [candidates.index.tolist(), from_steps.tolist()]
        )
        references = run.query(
            _REFERENCE_COUNTS.format(split=split),
            [agreed["given"].unique().tolist()],
        )
    agreed = agreed.astype({"slice": object, "given": object}).merge(
        references.astype({"slice": object, "given": object}), "left", ["slice", "given"]
    )
    wrong_counts = agreed.groupby(["slice", "given"], dropna=False)["key"].transform("size")
    is_habit = (wrong_counts >= _MIN_HABIT_PROMPTS) & (wrong_counts > agreed["prompts"].fillna(0))
    agreed = agreed.loc[~is_habit]
    pairs = list(zip(agreed["given"], agreed["answer"], strict=True))
    is_different = {pair: _differs_from_reference(*pair) for pair in set(pairs)}
    agreed = agreed.loc[np.array([is_different[pair] for pair in pairs], bool)]
    return agreed.set_index("key")[["given", "agreement"]].rename(
        columns={"given": "agreed_answer"}
    )


def _aggregate_visits(table: pa.Table) -> pd.DataFrame:
    """Sum the groups of each prompt, in all and by thirds. SQL windows take ten times as long."""
    order = np.lexsort(
        (table["group_id"].to_numpy(), table["step"].to_numpy(), table["key"].to_numpy())
    )
    visits = {name: table[name].to_numpy()[order] for name in table.column_names}
    keys, starts, counts = np.unique(visits["key"], return_index=True, return_counts=True)
    owners, ends = np.repeat(np.arange(len(keys)), counts), starts + counts - 1
    thirds = (3 * (np.arange(len(owners)) - starts[owners] + 0.5) / counts[owners]).astype(int)
    sums = {
        name: np.bincount(3 * owners + thirds, visits[name], 3 * len(keys)).reshape(-1, 3)
        for name in ("passes", "rollouts", "reward")
    }
    rollout_counts = sums["rollouts"].sum(axis=1)
    columns = {
        "groups": counts,
        "rollouts": rollout_counts.astype(np.int64),
        "pass_rate": sums["passes"].sum(axis=1) / rollout_counts,
        "reward": sums["reward"].sum(axis=1) / rollout_counts,
        "first_step": visits["step"][starts],
        "last_step": visits["step"][ends],
        "group_id": visits["group_id"][ends],
    }
    for index, third in enumerate(_THIRDS):
        columns |= {f"{third}_{name}": sums[name][:, index] for name in ("passes", "rollouts")}
    return pd.DataFrame(columns, keys).iloc[np.lexsort((-rollout_counts, columns["pass_rate"]))]


def _select_criteria(run: Run, split: str, pass_reward: float | None) -> list[PassCriterion]:
    """Use a correctness component, or else the top quarter of each slice's reward range.

    The range omits 5% at each end. If it starts at -1 or above, it reaches at least 1,
    so that partial credit alone does not pass.
    """
    components: dict[str | None, str] = {}
    for row in run.rows(_COMPONENTS) if pass_reward is None else ():
        if CORRECTNESS_COMPONENT.search(row["name"]):
            components.setdefault(row["slice"], row["name"])
    criteria = []
    for row in run.rows(_RANGES.format(split=split)):
        low, high = row["bounds"]
        high = max(high, 1.0) if low >= -1 else high
        threshold = high - (high - min(low, 0.0)) / 4 if pass_reward is None else pass_reward
        criteria.append(PassCriterion(row["slice"], components.get(row["slice"]), threshold))
    return criteria


def _has_risen(prompts: pd.DataFrame, low: str, high: str) -> pd.Series:
    """Return whether the pass rate in the third `high` exceeds that in `low`, by a z-test."""
    passes, counts = (
        [prompts[f"{t}_{name}"] for t in (low, high)] for name in ("passes", "rollouts")
    )
    change = passes[1] / counts[1] - passes[0] / counts[0]
    pooled = (passes[0] + passes[1]) / (counts[0] + counts[1])
    error = np.sqrt(pooled * (1 - pooled) * (1 / counts[0] + 1 / counts[1]))
    return (change >= _MIN_CHANGE) & (change >= _MIN_Z * error)


def _differs_from_reference(answer: str, reference: str) -> bool:
    """Return False for an equivalent answer, whose rejection is the grader's fault."""
    try:
        return verify_answer(rf"\boxed{{{answer}}}", reference) in ("wrong", "other-words")
    except ValueError:
        return False
