"""The context length that a run requires of vLLM, which reserves memory for it."""

from collections.abc import Iterable

from trainer.config import RunConfig
from trainer.datafiles import DatasetRow

_MARKUP_TOKENS = 64
"""Upper bound on the tokens that a chat template adds to a message."""
_SPARE_TOKENS = 256


def compute_required_context(
    config: RunConfig, rows: Iterable[DatasetRow], sample_prompt_tokens: int
) -> int:
    """Return an upper bound on a single-turn sequence, counting one token per byte of `rows`.

    `sample_prompt_tokens`, the length of one rendered prompt, bounds the template's overhead.
    """
    data = config.data
    # A text that is cut at a token may take a few more when it is encoded again.
    max_bytes = 2 * data.max_prompt_tokens if data.max_prompt_tokens else None

    def bound_token_count(row: DatasetRow) -> int:
        earlier_messages = [] if isinstance(row.prompt, str) else row.prompt[:-1]
        last = len(row.text.encode(errors="replace")[:max_bytes]) * data.template.count("{prompt}")
        return last + sum(
            len(str(m).encode(errors="replace")) + _MARKUP_TOKENS for m in earlier_messages
        )

    overhead = sample_prompt_tokens + len((data.system_prompt or "").encode()) + _SPARE_TOKENS
    return overhead + max(map(bound_token_count, rows)) + config.sampling.max_new_tokens
