"""Removing secrets from source files, and restoring them from the current version of the file."""

import contextlib
import re
import tokenize
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rollscope.secrets import REDACTED, redact_text, redact_tree

# A string literal, and the name that it is assigned to or passed after.
_PYTHON_LITERAL = re.compile(
    r"""(?:['"]?(?<![\w.-])(?P<name>[\w.-]{1,80})['"\]]{0,2}(?:: *str)? *[:=,] *"""
    r"(?:default=)?[rbf]?)?"
    r"""(?P<quote>['"])(?P<value>(?:\\.|(?!(?P=quote)).){0,4096})(?P=quote)"""
    r"|(?P<comment>#.*)"
)
# A line of YAML, TOML, JSON, INI or shell that holds one setting.
_SETTING = re.compile(
    r"""\s*(?:export |- )?['"]?(?P<name>[\w.-]{1,80})['"]? *[:=] *['"]?(?P<value>[^\s'",$]+)"""
)
CODE_SUFFIXES = (".py", ".sh", ".bash", ".sbatch", ".slurm")
_CREDENTIAL_FILE = re.compile(
    r"^\.|^id_|\.(?:env|pem|p12|pfx)$|(?:^|[_.-])(?:api)?(?:keys?|token|secrets?|credentials?"
    r"|passwords?|service.account)(?:$|[_.-])",
    re.IGNORECASE,
)
_OPEN_ASSIGNMENT = re.compile(rb"""([\w.-]{1,80})['"\]]{0,2}(?::[^=]{1,60})? *[:=] *[(\[]\s*$""")
# Both cases and two separate groups of digits, which identifiers and hashes do not have.
_RANDOM_LITERAL = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d[A-Za-z]+\d)[A-Za-z\d]{16,}")
_MIN_SECRET_LENGTH = 8
_ENCODING = ("utf-8", "surrogateescape")
"""Round-trips any bytes."""


def is_credential_file(path: Path) -> bool:
    return path.suffix not in CODE_SUFFIXES and bool(_CREDENTIAL_FILE.search(path.name))


def redact_source(content: bytes, file_name: str) -> tuple[bytes, list[int]]:
    """Return `content` without its secrets, and the indices of the lines that changed."""
    lines = content.split(b"\n")
    redacted = list(_redact_lines(lines, file_name))
    changed_indices = [index for index, line in enumerate(lines) if line != redacted[index]]
    return b"\n".join(redacted), changed_indices


def restore_secrets(content: bytes, indices: list[int], current: bytes, file_name: str) -> bytes:
    """Replace each redacted line of `content` by the line of `current` that redacts to it.

    Equal redacted lines are matched in order. Raises LookupError, with a line number, if
    `current` has no such line.
    """
    lines, candidates = content.split(b"\n"), dict[bytes, list[bytes]]()
    current_lines = current.split(b"\n")
    for line, redacted in zip(current_lines, _redact_lines(current_lines, file_name), strict=True):
        candidates.setdefault(redacted.strip(), []).append(line.strip())
    for index in indices:
        redacted = lines[index].strip()
        if not candidates.get(redacted):
            raise LookupError(index + 1)
        lines[index] = lines[index].replace(redacted, candidates[redacted].pop(0))
    return b"\n".join(lines)


def _redact_lines(lines: list[bytes], file_name: str) -> Iterator[bytes]:
    variable = ""  # The target of an assignment that continues on the following lines.
    string_spans = _find_multiline_strings(lines) if file_name.endswith(".py") else {}
    for index, line in enumerate(lines):
        yield _redact_line(line, file_name, variable, string_spans.get(index, []))
        if line.rstrip().endswith((b"(", b"[")):
            match = _OPEN_ASSIGNMENT.search(line[-200:])
            variable = match[1].decode() if match else ""
        elif line.lstrip().startswith((b")", b"]")):
            variable = ""


def _find_multiline_strings(lines: list[bytes]) -> dict[int, list[slice]]:
    """Return the columns that multi-line string literals occupy, by line index."""
    spans: dict[int, list[slice]] = {}
    source = (line.decode(*_ENCODING).encode(errors="replace").decode() + "\n" for line in lines)
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(source.__next__):
            (first, start), (last, end) = token.start, token.end
            if last > first:
                for number in range(first, last + 1):
                    span = slice(start if number == first else 0, end if number == last else None)
                    spans.setdefault(number - 1, []).append(span)
    return spans


def _redact_line(line: bytes, file_name: str, variable: str, string_spans: list[slice]) -> bytes:
    if len(line.strip()) < _MIN_SECRET_LENGTH:
        return line
    text = line.decode(*_ENCODING)
    if not file_name.endswith(".py"):
        return _redact_plain_text(text).encode(*_ENCODING)
    # `api_key=args.api_key` is code, so only literals are examined.
    for span in reversed(string_spans):
        suffix = "" if span.stop is None else text[span.stop :]
        text = text[: span.start] + _redact_plain_text(text[span]) + suffix
    return _PYTHON_LITERAL.sub(partial(_redact_match, variable=variable), text).encode(*_ENCODING)


def _redact_plain_text(text: str) -> str:
    return redact_text(_SETTING.sub(_redact_match, text, count=1))


def _redact_match(match: re.Match[str], variable: str = "") -> str:
    if (value := match["value"]) is None:
        return redact_text(match[0])
    if len(value) < _MIN_SECRET_LENGTH or REDACTED in value:
        return match[0]
    start, end = (position - match.start() for position in match.span("value"))
    is_random = match.re is _PYTHON_LITERAL and _RANDOM_LITERAL.fullmatch(value)
    redacted = REDACTED if is_random else redact_tree(value, match["name"] or variable)
    return match[0][:start] + redacted + match[0][end:]
