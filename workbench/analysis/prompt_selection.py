"""Selection of prompts by category and pass rate, for the `prompts` command and its page."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import pandas as pd

from diagnosis.analyses.prompts import CATEGORIES, PassCriterion, PromptTable

SUSPECT_LABEL = "suspect-label"
CATEGORY_MEANINGS = CATEGORIES | {
    SUSPECT_LABEL: "Later rollouts agree on another answer, so the reference may be wrong."
}
_MAX_LISTED_CRITERIA = 4


def select_prompts(
    table: PromptTable,
    categories: Collection[str],
    min_pass_rate: float | None,
    max_pass_rate: float | None,
    suspects: pd.DataFrame | None,
) -> pd.DataFrame:
    """Return the prompts in any of `categories`, or all, within the inclusive bounds.

    The result has the columns of `suspects`, which `SUSPECT_LABEL` requires.
    """
    prompts = table.prompts if suspects is None else table.prompts.join(suspects)
    mask = prompts["pass_rate"].between(
        min_pass_rate or 0, 1 if max_pass_rate is None else max_pass_rate
    )
    if categories:
        is_suspect = prompts["agreed_answer"].notna() if SUSPECT_LABEL in categories else False
        mask &= prompts["category"].isin(categories) | is_suspect
    return prompts if mask.all() else prompts.loc[mask]


def to_records(prompts: pd.DataFrame) -> list[dict[Hashable, Any]]:
    """Return the rows of `prompts`, with None for each missing value."""
    return prompts.astype(object).where(prompts.notna(), None).to_dict("records")


def describe_criteria(criteria: Sequence[PassCriterion]) -> str:
    slices = defaultdict(list)
    for criterion in criteria:
        slices[criterion.describe()].append(criterion.slice or "no slice")
    conditions = [
        text
        if len(slices) == 1
        else f"{text} ({', '.join(names[:3])}{', ...' if names[3:] else ''})"
        for text, names in slices.items()
    ]
    if len(conditions) > _MAX_LISTED_CRITERIA:
        conditions = ["it is correct, or in the top quarter of its slice's reward range"]
    condition = ", or ".join(conditions) or "it has a reward"
    return f"A rollout passes if {condition}. Infrastructure failures are not counted."
