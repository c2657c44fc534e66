"""The SQL query of each chart, written to be edited in the console."""

from collections.abc import Sequence

from store.schema.views import quote_literal

PHASES = """\
PIVOT timings ON phase USING sum(seconds) GROUP BY step
ORDER BY step"""
ZERO_VARIANCE_GROUPS = """\
SELECT step, avg((reward_std = 0)::INT) AS flat_share,
       avg(reward_mean) FILTER (reward_std = 0) AS their_reward
FROM groups
WHERE size > 1
GROUP BY step
ORDER BY step"""
PASS_RATES = """\
SELECT prompt, step, avg(reward) AS reward,
       avg((reward = (SELECT max(reward) FROM rollouts WHERE isfinite(reward)))::INT) AS pass_rate
FROM rollouts
WHERE isfinite(reward)
GROUP BY prompt, step
ORDER BY prompt, step"""


def build_curves_query(
    names: Sequence[str], table: str = "signals", several_runs: bool = False
) -> str:
    keys = "name, step" if len(names) > 1 else "step"
    if several_runs:
        keys = f"run_name, run_id, {keys}"
    name_list = ", ".join(map(quote_literal, names))
    return f"SELECT {keys}, value\nFROM {table}\nWHERE name IN ({name_list})\nORDER BY {keys}"


def build_kl_by_role_query(first: int, last: int) -> str:
    return f"""\
SELECT step, role, sum(kl) / any_value(responses) AS kl, count(*) AS tokens
FROM tokens
JOIN (SELECT step, count(kl) AS responses FROM rollouts WHERE kept GROUP BY step) USING (step)
WHERE trained AND step BETWEEN {max(first, 0)} AND {last}
GROUP BY step, role
ORDER BY step, role"""


def build_grad_norms_query(kind: str) -> str:
    return f"""\
SELECT step, model, name, max(grad_norm) AS grad_norm
FROM grad_norms
WHERE kind = {quote_literal(kind)}
GROUP BY ALL
ORDER BY ALL"""


def build_tokens_query(evaluation: bool, step: int, rollout_id: int) -> str:
    return f"""\
SELECT position, text, role, trained, logp_sampler, logp_old, logp_ref, kl, entropy, advantage
FROM {"eval_tokens" if evaluation else "tokens"}
WHERE step = {step} AND rollout_id = {rollout_id}
ORDER BY position"""


def build_turns_query(step: int) -> str:
    return f"""\
SELECT rollout_id, turn, outcome, seconds
FROM turns
WHERE step = {step}
ORDER BY sum(seconds) OVER (PARTITION BY rollout_id) DESC, rollout_id, turn"""
