"""An exact decomposition of the KL to the reference."""

from typing import Literal

import pandas as pd

from diagnosis.evidence import Evidence

KlPart = Literal["role", "position", "token", "rollout"]
_COLUMNS = {"role": "role", "position": "position", "token": "text", "rollout": "rollout_id"}
_PARTS = """
    WITH parts AS (
        SELECT step, {column} AS part, count(*) AS tokens,
               sum(logp_old::DOUBLE - logp_ref) AS kl,
               sum(logp_sampler::DOUBLE - logp_old) AS sampler_gap
        FROM tokens WHERE trained AND kl IS NOT NULL AND step BETWEEN $1 AND $2 GROUP BY ALL),
    batches AS (
        SELECT step, count(kl) AS responses FROM rollouts
        WHERE kept AND step BETWEEN $1 AND $2 GROUP BY step)
    SELECT step, part, kl / responses AS kl, sampler_gap / responses AS sampler_gap, tokens,
           responses
    FROM parts JOIN batches USING (step) WHERE responses > 0 ORDER BY step, part"""


def kl_parts(
    evidence: Evidence, by: KlPart, first: int = 0, last: int | None = None
) -> pd.DataFrame:
    """Decompose the KL of steps `first` to `last` by token role, position, token or rollout.

    Columns: `step`, `part`, `kl`, `sampler_gap`, `tokens` and the step's `responses`. A step's
    parts sum to its `kl` and `sampler_gap` signals, in nats per response. It reads every token of
    those steps.
    """
    last = evidence.horizon if last is None else last
    return evidence.read_frame(_PARTS.format(column=_COLUMNS[by]), [first, last])
