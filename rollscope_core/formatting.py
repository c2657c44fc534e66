"""Text formatting shared by the trainer, the CLI and the workbench."""

import re
from collections.abc import Sequence

from rollscope.secrets import redact_text

# Control characters drive terminals, bidirectional overrides reorder the text that follows them,
# and surrogates cannot be encoded.
_UNSAFE_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """Return `text` with secrets redacted and control characters escaped."""
    return _UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], redact_text(text))


def format_list(items: Sequence[str], max_count: int = 5) -> str:
    """Join the first `max_count` of `items` with commas, and count the rest as "and N more"."""
    joined_items, omitted_count = ", ".join(items[:max_count]), len(items) - max_count
    return f"{joined_items} and {omitted_count:,} more" if omitted_count > 0 else joined_items
