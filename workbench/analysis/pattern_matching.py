"""Matching a user's regular expression against generated text, with a timeout."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence

from rollscope import InputError
from store import Run
from store.read.generated_text import build_generated_text_sql
from store.read.queries import build_rollout_condition

TIMEOUT_SECONDS = 10.0
_IS_RE2 = "SELECT try(regexp_matches('', pattern)) AS matches FROM unnest([?]) AS t(pattern)"
_MATCH_SCRIPT = """
import json, re, sys
pattern, texts = json.load(sys.stdin)
search = re.compile(pattern, re.IGNORECASE).search
print(json.dumps([rollout_id for rollout_id, text in texts if search(text)]))"""


def find_matching_rollouts(run: Run, pattern: str, rollouts: Sequence[tuple[int, int]]) -> set[int]:
    """Return the ids of those (step, rollout_id) whose generated text matches, in any case.

    DuckDB's RE2 takes linear time, but has no backreferences or lookarounds. Python's `re` matches
    such a pattern, in a child process, since it can backtrack without limit.
    """
    texts = f"""
        SELECT rollout_id, coalesce({build_generated_text_sql()}, '') AS text
        FROM rollouts WHERE {build_rollout_condition(rollouts)}"""
    if run.rows(_IS_RE2, [pattern])[0]["matches"] is not None:
        query = f"SELECT rollout_id FROM ({texts}) WHERE regexp_matches(text, ?, 'i')"
        return {row["rollout_id"] for row in run.rows(query, [pattern])}
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"'{pattern}' is not a valid regular expression: {error}.") from error
    request = json.dumps([pattern, [list(row.values()) for row in run.rows(texts)]])
    try:
        command = [sys.executable, "-I", "-S", "-c", _MATCH_SCRIPT]
        output = subprocess.check_output(command, input=request.encode(), timeout=TIMEOUT_SECONDS)
    except (subprocess.TimeoutExpired, subprocess.CalledProcessError) as error:
        raise InputError(
            f"'{pattern}' did not finish matching within {TIMEOUT_SECONDS:g} s. Bound its "
            "repetitions, as in .{1,50} in place of .+"
        ) from error
    return set(json.loads(output))
