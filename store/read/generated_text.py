"""SQL for the part of a response that the model wrote, without the output of its tools."""

_OBSERVATION_TAGS = ("information", "tool_response", "observation")
_OBSERVATION = "(?s)" + "|".join(f"<{name}>.*?(</{name}>|$)" for name in _OBSERVATION_TAGS)


def build_generated_text_sql(table: str = "rollouts", alias: str | None = None) -> str:
    """An expression over `table`: the actions of its turns, or else its text outside tool tags."""
    turns, rollout = table.replace("rollouts", "turns"), alias or table
    return f"""coalesce(
        (SELECT string_agg(action, chr(10) ORDER BY turn) FROM {turns} t
         WHERE t.step = {rollout}.step AND t.rollout_id = {rollout}.rollout_id
         HAVING bool_or(observation != '')),
        regexp_replace(response, '{_OBSERVATION}', '', 'g'))"""


def build_search_sql(text_sql: str, table: str, alias: str | None = None) -> str:
    """A condition that the prompt or the generated text contains `text_sql`, in any case."""
    generated = build_generated_text_sql(table, alias)
    return f"contains(lower(concat(prompt, {generated})), lower({text_sql}))"
