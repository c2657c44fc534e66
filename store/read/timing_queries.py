"""The time breakdown of a step's slowest rollouts."""

from collections import defaultdict

from store.read.queries import Row
from store.run import Run

MAX_ROLLOUTS = 12


def read_slowest_rollouts(run: Run, step: int) -> list[Row]:
    """Return `step`'s slowest rollouts by turn and reward time, with `turns` and the median."""
    with run.snapshot():
        rollouts = run.rows(
            f"""
            SELECT rollout_id, right(prompt, 160) AS prompt, drop_reason, finish_reason,
                   response_tokens, queue_seconds, reward_seconds,
                   turn_seconds + coalesce(reward_seconds, 0) AS seconds,
                   median(turn_seconds + coalesce(reward_seconds, 0)) OVER () AS median_seconds
            FROM rollouts JOIN (
                SELECT rollout_id, sum(seconds) AS turn_seconds FROM turns WHERE step = $1
                GROUP BY rollout_id
            ) USING (rollout_id)
            WHERE step = $1 AND isfinite(turn_seconds)
            ORDER BY seconds DESC, response_tokens DESC, rollout_id LIMIT {MAX_ROLLOUTS}""",
            [step],
        )
        # A turn's searches run concurrently, and its other tool calls sequentially.
        turns = run.rows(
            """
            SELECT rollout_id, turn, outcome, seconds, search_seconds NOT NULL AS searched,
                   coalesce(search_seconds, call_seconds) AS tool_seconds
            FROM turns LEFT JOIN (
                SELECT rollout_id, turn, max(seconds) AS search_seconds FROM retrievals
                WHERE step = $1 GROUP BY ALL
            ) USING (rollout_id, turn) LEFT JOIN (
                SELECT rollout_id, turn, sum(seconds) AS call_seconds FROM tool_calls
                WHERE step = $1 GROUP BY ALL
            ) USING (rollout_id, turn)
            WHERE step = $1 AND list_contains($2::BIGINT[], rollout_id) ORDER BY turn""",
            [step, [rollout["rollout_id"] for rollout in rollouts]],
        )
    by_rollout = defaultdict(list)
    for turn in turns:
        by_rollout[turn["rollout_id"]].append(turn)
    return [rollout | {"turns": by_rollout[rollout["rollout_id"]]} for rollout in rollouts]
