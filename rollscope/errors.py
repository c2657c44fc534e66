"""Errors that are shown to the user as a message, never as a traceback."""

import contextlib
import errno
import os
import sys

from rollscope.secrets import redact_text

_DISK_FULL_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(Exception):
    """Bad input. The message names the cause and the next step; commands exit with 2."""


class StoreBusyError(InputError):
    """Another process holds the store's write lock."""


def print_warning(message: str) -> None:
    """Print `message` to stderr. It never raises, since stderr may be closed or on a full disk."""
    with contextlib.suppress(OSError, ValueError):
        print(f"rollscope: {redact_text(message)}", file=sys.stderr)


def as_os_error(error: Exception, message: str) -> OSError:
    """Return an `OSError` for `error`.

    DuckDB and safetensors report a full disk only in the message.
    """
    code = next((code for code in _DISK_FULL_CODES if os.strerror(code) in str(error)), None)
    return OSError(code, message) if code else OSError(message)


def is_disk_full(error: OSError) -> bool:
    return error.errno in _DISK_FULL_CODES
