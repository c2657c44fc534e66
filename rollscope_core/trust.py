"""The trust check for code that a run, sweep or experiment names.

Any file in a run can be forged. Its code runs without confirmation only if it carries an HMAC
made with this user's key.
"""

import contextlib
import hashlib
import hmac
import os
import secrets
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rollscope import InputError
from rollscope_core.formatting import printable


def require_trust(code: Sequence[str], source: str, trusted: bool, location: str = "") -> None:
    """Raise InputError unless `code` is empty, `trusted` is set, or the user confirms at a prompt.

    `code` lists what would run and has no valid signature, `source` is what names it, such as
    "run", and `location` is where it would be loaded from.
    """
    if trusted or not code:
        return
    origin = f", from {location}" if location else ""
    problem = (
        f"This {source} names {' and '.join(map(repr, code))}{origin}, which would run with your "
        f"permissions. The {source} has no valid signature from your account."
    )
    advice = "Review that code, then add --trust-code."
    if "RANK" in os.environ or not (sys.stdin and sys.stdin.isatty()):
        raise InputError(f"{problem} {advice}")
    print(f"{printable(problem)} Trust it? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError(f"Nothing was started. {advice}")


def verify_signature(text: str, signature: object) -> bool:
    """Return whether `signature`, which is untrusted input, is this user's signature of `text`."""
    expected = compute_signature(text)
    if not (expected and isinstance(signature, str)):
        return False
    return hmac.compare_digest(signature.encode(errors="replace"), expected.encode())


def compute_signature(text: str) -> str | None:
    """Return the HMAC of `text` under this user's key, or None if the key file is inaccessible."""
    try:
        return hmac.new(_load_or_create_key(), text.encode(), hashlib.sha256).hexdigest()
    except (OSError, RuntimeError):
        return None


def _load_or_create_key() -> bytes:
    state_directory = os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser()
    file = Path(state_directory, "rollscope", "signing-key")
    if not file.exists():
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(
            dir=file.parent
        ) as temporary_file:  # Only its owner can read it.
            temporary_file.write(secrets.token_hex(32).encode())
            temporary_file.flush()
            # If processes race, the first link wins.
            with contextlib.suppress(FileExistsError):
                os.link(temporary_file.name, file)
    if not (key := file.read_bytes()):
        raise OSError(f"{file} is empty")
    return key
