"""Upper bounds on sequence length, without reading the prompts or importing user code."""

from trainer.config.schema import RunConfig

ASSUMED_PROMPT_TOKENS = 1024
_CHARACTERS_PER_TOKEN = 4


def may_be_multi_turn(config: RunConfig) -> bool:
    """Return whether `config` may be multi-turn. Any custom task may be an environment."""
    tasks = [dataset_config.task for dataset_config in config.dataset_configs.values()]
    return any(task.name == "search" or ":" in (task.name or "") or task.tools for task in tasks)


def estimate_max_rollout_tokens(config: RunConfig) -> int:
    if config.mixture:
        return max(map(estimate_max_rollout_tokens, config.dataset_configs.values()))
    task, search, limit = config.task, config.search, config.sampling.max_total_tokens
    if task.name == "search":
        turns, passages = search.max_turns, config.retrieval.top_k * search.max_passage_chars
        observation_chars = min(passages, search.max_observation_chars)
    elif task.tools or (limit and may_be_multi_turn(config)):
        turns, observation_chars = task.max_turns, task.max_observation_chars
    else:
        return config.sampling.max_new_tokens
    tokens = (
        turns * config.sampling.max_new_tokens
        + (turns - 1) * observation_chars // _CHARACTERS_PER_TOKEN
    )
    return min(tokens, limit or tokens)


def get_context_limit(config: RunConfig, model_context: int | None) -> int | None:
    engine = config.vllm.context_length if config.sampling.backend == "vllm" else None
    return min(
        filter(None, (model_context, config.sampling.max_total_tokens, engine)), default=None
    )


def estimate_max_sequence_tokens(config: RunConfig, model_context: int | None) -> int:
    """Return the maximum length of a prompt plus its rollout."""
    tokens = max(
        (c.data.max_prompt_tokens or ASSUMED_PROMPT_TOKENS) + estimate_max_rollout_tokens(c)
        for c in config.dataset_configs.values()
    )
    return min(tokens, get_context_limit(config, model_context) or tokens)
