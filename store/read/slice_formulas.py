"""`rollscope.signals.formulas` as SQL, for a run that is regrouped after it was recorded.

Decoding millions of rollouts into records would take minutes. A test keeps both forms equal.
"""

from collections.abc import Mapping

from rollscope.dataset_rows import NO_SLICE
from rollscope.signals.episodes import UNKNOWN_TOOL

_STEP_TOTAL = "nullif(sum({0}) OVER (PARTITION BY step), 0)"
_IS_AGENTIC = "bool_or(is_episode OR finish_reason IN ('timeout', 'server_error'))"


def _build_token_mean(column: str) -> str:
    weight = "coalesce(nullif(trained_tokens, 0), nullif(response_tokens, 0), 1)"
    return f"weighted_avg(if(kept, {column}, NULL), {weight})"


def _build_fraction(amount: str) -> str:
    return f"{amount} / {_STEP_TOTAL.format(amount)}"


_FINITE = "FILTER (isfinite(reward))"
_ROLLOUT_FORMULAS = {
    "reward": f"avg(reward) {_FINITE}",
    "reward_std": "stddev_samp(if(isfinite(reward), reward, NULL))",
    "reward_min": f"min(reward) {_FINITE}",
    "reward_max": f"max(reward) {_FINITE}",
    "reward_count": f"count(*) {_FINITE}",
    "reward_kept": "avg(reward) FILTER (isfinite(reward) AND kept)",
    "reward_error_fraction": "if(bool_or(reward NOT NULL OR reward_error NOT NULL), "
    f"1 - count(*) {_FINITE} / count(*), NULL)",
    "advantage_max": "max(abs(advantage))",
    "response_length": "avg(generated_tokens)",
    "truncated_fraction": "avg((finish_reason IN ('length', 'context_overflow') "
    "OR has_truncated_turn IS TRUE)::INT) FILTER (finish_reason NOT NULL)",
    **{name: f"avg({name}) FILTER (kept)" for name in ("kl", "kl_k2", "kl_k3", "sampler_gap")},
    **{n: _build_token_mean(n) for n in ("entropy", "sampler_gap_abs", "masked_fraction")},
    "kl_stderr": "if(bool_and(isfinite(kl)) FILTER (kept), "
    "stddev_samp(if(isfinite(kl) AND kept, kl, NULL)) / sqrt(count(kl) FILTER (kept)), NULL)",
    "staleness": "if(count(policy_version) FILTER (kept) > 0, "
    "greatest(step - 1 - min(policy_version) FILTER (kept), 0), NULL)",
    "timeout_fraction": f"if({_IS_AGENTIC}, "
    "avg((finish_reason = 'timeout' OR has_timeout) IS TRUE::INT), NULL)",
    "infrastructure_failure_fraction": f"if({_IS_AGENTIC}, "
    "avg((failure_source IS NOT DISTINCT FROM 'infrastructure')::INT), NULL)",
    "turns": "if(bool_or(is_episode), avg(coalesce(turn_count, 1)), NULL)",
    "tool_calls": "if(bool_or(is_episode), avg(coalesce(call_count, 0)), NULL)",
    "turn_limit_fraction": "if(bool_or(is_episode), "
    "avg((finish_reason IS NOT DISTINCT FROM 'max_turns')::INT), NULL)",
    "tool_error_fraction": "sum(error_count) / sum(call_count)",
    "batch_fraction": _build_fraction("count(*)"),
    "token_fraction": _build_fraction("coalesce(sum(generated_tokens), 0)"),
}
_GROUP_FORMULAS = {
    "group_reward_std": "avg(reward_std)",
    "zero_advantage_fraction": "avg((reward_std = 0)::INT)",
    "kept_fraction": "avg(kept::INT)",
    "refill_rounds": "max(refill_round) + 1",
    "time_fraction": _build_fraction("coalesce(sum(seconds), 0)"),
}
_EVAL_FORMULAS = {
    "eval_reward": f"avg(reward) {_FINITE}",
    "eval_reward_count": f"count(*) {_FINITE}",
}
_EVAL_GROUP_FORMULAS = {
    "eval_reward_stderr": "stddev_samp(if(isfinite(reward_mean), reward_mean, NULL)) "
    "/ sqrt(count(reward_mean))"
}
_TOOL_FORMULAS = {
    "calls": "count(*)",
    "errors": "count(error_kind)",
    "timeouts": "count(*) FILTER (error_kind = 'timeout')",
    "call_seconds": "avg(seconds)",
}


def _aggregate_signals(formulas: Mapping[str, str], source: str, keys: str = "") -> str:
    columns = ", ".join(f'({sql})::DOUBLE AS "{name}"' for name, sql in formulas.items())
    names = ", ".join(f'"{name}"' for name in formulas)
    return f"""
        FROM (SELECT step, slice, {keys} max(attempt) AS attempt, {columns} FROM {source}
              GROUP BY {keys} step, slice)
        UNPIVOT (value FOR name IN ({names}))"""


def build_slice_signals_query(views: Mapping[str, str], prefix: str) -> str:
    """Return a query for `slice_signals`, given the regrouped `views` of groups and rollouts.

    The other tables are read under `prefix`.
    """
    rollouts = f"({views['rollouts']})"
    episodes = f"""{rollouts}
        LEFT JOIN (SELECT step, rollout_id, count(*) AS turn_count,
                          bool_or(outcome = 'length') AS has_truncated_turn
                   FROM {prefix}turns GROUP BY ALL) USING (step, rollout_id)
        LEFT JOIN (SELECT step, rollout_id, count(*) AS call_count, count(error) AS error_count,
                          bool_or(error_kind = 'timeout') AS has_timeout
                   FROM {prefix}tool_calls GROUP BY ALL) USING (step, rollout_id)"""
    calls = f"""(
        SELECT c.*, slice,
               if(name = '' OR error_kind = 'unknown_tool', '{UNKNOWN_TOOL}', name) AS tool
        FROM {prefix}tool_calls c JOIN {rollouts} USING (step, rollout_id))"""
    queries = [
        _aggregate_signals(_ROLLOUT_FORMULAS, episodes),
        _aggregate_signals(_GROUP_FORMULAS, f"({views['groups']})"),
        _aggregate_signals(_EVAL_FORMULAS, f"({views['eval_rollouts']})"),
        _aggregate_signals(_EVAL_GROUP_FORMULAS, f"({views['eval_groups']})"),
        "SELECT * EXCLUDE tool REPLACE ('tool/' || tool || '/' || name AS name) "
        + _aggregate_signals(_TOOL_FORMULAS, calls, "tool,"),
        f"""SELECT step, slice, 'reward/' || name AS name, avg(value) AS value,
                   max(c.attempt) AS attempt
            FROM {prefix}reward_components c JOIN {rollouts} USING (step, rollout_id)
            WHERE isfinite(value) AND reward_error IS NULL GROUP BY ALL""",
    ]
    # The two signals about filtering exist only if the trainer recorded its dropped groups.
    return f"""
        SELECT step, coalesce(slice, '{NO_SLICE}') AS slice, name, value,
               false AS inherited, attempt
        FROM ({" UNION ALL BY NAME ".join(f"({query})" for query in queries)}) regrouped
        WHERE (name NOT IN ('reward_kept', 'kept_fraction')
            OR step IN (SELECT step FROM {prefix}signals WHERE name = 'reward_kept'))
        QUALIFY count(regrouped.slice) OVER (PARTITION BY step, starts_with(name, 'eval_')) > 0"""
