"""Redaction of keys, tokens and passwords from text that is stored or shared."""

import contextlib
import json
import os
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

REDACTED = "[hidden]"
SECRETS_VARIABLE = "ROLLSCOPE_SECRET_SETTINGS"
"""A JSON list of settings, which the trainer applies after those of its command line."""
SECRET_VALUES_VARIABLE = "ROLLSCOPE_REDACT"
"""A JSON list of the secret values that a parent process found, such as on a command line."""
# Names that always denote a secret. `_is_key_name` decides for others that end in `key` or `token`.
_NAME = (
    r"(?:api[_-]?key|secret(?:[_-](?:access[_-])?key)?|passw(?:or)?d|credentials?|webhook(?:_url)?"
    r"|(?:private|access|wandb|swanlab)[_.-]key|use_wandb|authorization"
    r"|(?:hub|hf|auth|access|api|bearer|github|session|vllm|rollscope)[_-]token)"
)
_SECRET_NAME = re.compile(
    rf"(?:{_NAME}s?|(?:^|\.)token|(?:^|[_.-])(?:pass|passphrase|pwd|cookie|auth|bearer))$", re.I
)
# Names that denote a credential even in a dataset, where `secret` or `password` may be an answer.
_CREDENTIAL_NAME = re.compile(
    r"(?:api[_-]?key|(?:private|access|secret)[_-]key|client[_-]secret|authorization|webhook_url"
    r"|(?:hub|hf|auth|access|api|bearer|github|session)[_-]token)$",
    re.I,
)
_KEY_NAME = re.compile(r"(?:^|[_.-])([a-z0-9]*)[_-]?(?:key|token|pat(?<=[_-]pat))$")
# Such a word anywhere in a name, as in judge_tokens or openai_key_backup. The value decides.
_KEY_WORD = re.compile(r"(?:key|token|secret|passw(?:or)?d)s?(?![a-z])[^.]*$")
_RANDOM = re.compile(r"(?=[a-z]{0,40}\d)(?=\d{0,40}[a-z])[a-z\d]{8}|[a-z]{24}", re.I)
# Qualifiers of `key` or `token` that denote a data column or a text token, not a secret.
_NON_SECRET_QUALIFIERS = re.compile(
    r"(?:prompt|question|problem|answer|solution|truth|response|completion|message|text|content"
    r"|input|output|label|target|image|video|audio|tool|reward|score|metric|fn|source|data|dataset"
    r"|column|field|id|index|info|meta|metadata|sort|group|primary|foreign|cache|step|public"
    r"|eos|bos|eot|eod|pad|unk|sep|cls|mask|stop|start|end|begin|think|special|per|max|min|num"
    r"|first|last|next|new|placeholder)s?"
)
_WORDS = re.compile(r"[A-Za-z][a-z]{0,15}(?:[_./-][A-Za-z][a-z]{0,15}){0,3}")
# `name=value`, `name: value`, `"name": "value"`, `--name value` and `"--name", "value"`.
_ASSIGNMENT = re.compile(
    r"(?i)(?<![\w.-])(?=([\w.-]{0,80}(?:key|token|secret|pass|pwd|cookie)[\w-]{0,20})"
    r"((?:\\?['\"])?(?: {0,40}[=:│|][ \t]{0,40}|(?P<flag> |, ?))(?:\\?['\"])?)"
    r"([^\s'\",&\\]{8,}))"
)
_DECIMAL = re.compile(r"[-+]?(?:\d*\.\d+|\d+(?=e[-+]))(?:e[-+]?\d+)?[\])};.]*", re.I)
_IDENTIFIER = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=-]+")
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
# A fast necessary condition for a value after a secret's name. Metrics about tokens fail it.
_NAMED_VALUE = re.compile(
    r"(?:key|token|pass|secret|pwd|cookie|credential|webhook|use_wandb|authorization)[\w-]{0,20}"
    r"[\\'\"]{0,2}[ \t=:│|,]{1,82}[\\'\"]{0,2}(?![-+\d.e]+(?![^\s'\",&]))[^\s'\",&]{8}"
    r"|passw|secret|api_key"
)
_NAMED_VALUE_KEYWORD = "\0"
"""Stands for a match of `_NAMED_VALUE` among the keywords of a text."""
_MIN_SECRET_LENGTH = 8
_NON_SECRET_PREFIXES = ("<", "/", "~/", "./", "../")
"""Prefixes of markup and paths."""
# Each pattern follows the lowercase substrings of which a match has one: searching for those is a
# hundred times faster. Group 1 is the text before the secret.
_PATTERNS = [
    (keywords.split(), re.compile(pattern))
    for keywords, pattern in (
        ("://", r"(://)[^/\s:@]{0,200}:[^/\s]{1,200}(?=@)"),
        ("://", r"(https?://)[^/\s:@]{16,200}(?=@)"),
        ("bearer", r"(\bBearer )[\w.~+/=-]{8,}"),
        ("authorization", r"(?i)(authorization\W{1,8}(?:basic|bearer|token) +)[\w.~+/=-]{4,}"),
        ("login", r"(\b(?:wandb|swanlab) +login(?: +-[\w-]+(?:[ =]http\S+)?)* +)\w[\w-]{15,}"),
        ("curl", r"(\bcurl\b.{0,200}? (?:-u|--user) ['\"]?[^\s:]+:)[^\s'\"]+"),
        ("hooks", r"(hooks\.slack\.com/|/api/webhooks/)[\w/-]+"),
        (
            "token= key= sig= signature= auth=",
            r"(?i)([?&](?:[\w-]{0,20}[_-])?(?:token|key|sig|signature|auth)=)[^&\s'\"]{8,}",
        ),
        (
            _NAMED_VALUE_KEYWORD,
            rf"(?i)({_NAME}['\"]? ?[=:] ?['\"]?|--[\w.-]{{0,40}}{_NAME} )"
            r"(?!Bearer |--|\[hidden\])[^\s'\",&]{8,}",
        ),
        (
            "hf_ sk- ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ akia aiza wandb_v1_ xox",
            r"()\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|AKIA[A-Z0-9]{16}"
            r"|github_pat_\w{20,}|AIza[\w-]{35}|wandb_v1_\w{20,}|xox[abp]-[\w-]{10,})",
        ),
    )
]
_BARE_NAMES = ("key", "token", "secret", "pass", "pwd", "cookie")
_KEYWORDS = {word for keywords, _ in _PATTERNS for word in keywords}
_registered_secrets: set[str] = set()


def redact_text(text: str) -> str:
    """Redact from `text` all secret patterns, and the values of this process's secret variables."""
    values = list_secret_values()
    text = redact_values(text, values)
    keywords = _find_keywords(_ANSI_ESCAPE.sub("", text), _KEYWORDS)
    if not keywords and "\x1b" not in text:
        return text
    return "".join(_redact_line(line, keywords, values) for line in text.splitlines(True))


def list_secret_values() -> list[str]:
    """Return the secrets that this process knows, longest first."""
    return sorted(_get_secret_values(), key=len, reverse=True)


def is_plain_word(text: str) -> bool:
    """Return whether `text` is a word or a name, as a misidentified secret often is."""
    return bool(_WORDS.fullmatch(text))


def redact_values(text: str, values: Iterable[str]) -> str:
    """Redact the secret `values` from `text`, and nothing that only resembles a secret."""
    for value in values:
        if value in text:
            text = _replace_secret(value, text)
    return text


@lru_cache(maxsize=1024)
def is_credential_name(name: str) -> bool:
    return bool(_CREDENTIAL_NAME.search(name))


def find_secrets(text: str) -> set[str]:
    """Return the values that `text` shows to be secrets by their name or their form."""
    text = _ANSI_ESCAPE.sub("", text)
    return {text[start:end].rpartition(":")[2] for start, end in _find_spans(text, _KEYWORDS)}


def find_file_secrets(text: str) -> set[str]:
    """Like `find_secrets`, for source code, where most matches are expressions and not values."""
    return set(filter(_IDENTIFIER.fullmatch, find_secrets(text)))


def find_command_secrets(argv: Sequence[str]) -> set[str]:
    """Return the secret values among a command's arguments, whatever their length."""
    values = find_secrets(" ".join(argv))
    for previous, argument in pairwise(argv):
        name, equals, value = argument.partition("=")
        follows_flag = previous.startswith("--") and "=" not in previous and argument[:2] != "--"
        if follows_flag and _is_secret_setting(previous[2:].replace("-", "_"), argument):
            values.add(argument)
        if equals and _is_secret_setting(name.lstrip("-+").replace("-", "_"), value):
            values.add(value)
    return values


def redact_command(argv: Sequence[str]) -> list[str]:
    values = find_command_secrets(argv)

    def redact_argument(argument: str) -> str:
        name, equals, value = argument.partition("=")
        if argument in values:
            return REDACTED
        return redact_text(f"{name}={REDACTED}" if equals and value in values else argument)

    return [redact_argument(argument) for argument in argv]


def register_secrets(values: Iterable[str]) -> None:
    """Redact `values` wherever they occur, except those too short to tell from ordinary text."""
    for value in values:
        minimum_length = 6 if _IDENTIFIER.fullmatch(value) else _MIN_SECRET_LENGTH
        if len(value) >= minimum_length and REDACTED not in value:
            _registered_secrets.add(value)


def export_secrets() -> dict[str, str]:
    """Return the environment variable by which a child process redacts the registered values."""
    values = sorted(_registered_secrets | _read_inherited_secrets())
    return {SECRET_VALUES_VARIABLE: json.dumps(values)} if values else {}


def _read_inherited_secrets() -> set[str]:
    with contextlib.suppress(ValueError, TypeError):
        return set(filter(None, map(str, json.loads(os.environ.get(SECRET_VALUES_VARIABLE, "[]")))))
    return set()


def _get_secret_values() -> set[str]:
    variables = {
        value
        for name, value in os.environ.items()
        if len(value) >= _MIN_SECRET_LENGTH and _is_secret_variable(name, value)
    }
    return variables | _registered_secrets | _read_inherited_secrets()


def _redact_line(line: str, keywords: Iterable[str], values: Sequence[str]) -> str:
    """A line that holds a secret loses its ANSI escapes, which may lie inside the secret."""
    redacted = plain = _ANSI_ESCAPE.sub("", line) if "\x1b" in line else line
    if plain != line:
        for value in values:
            redacted = _replace_secret(value, redacted)
    pieces, position = [], 0
    for start, end in sorted(_find_spans(redacted, keywords)):
        if start >= position:
            pieces += [redacted[position:start], REDACTED]
        position = max(position, end)
    redacted = "".join(pieces) + redacted[position:]
    return line if redacted == plain else redacted


def _find_keywords(text: str, candidates: Iterable[str]) -> set[str]:
    lowercase = text.lower()
    return {
        keyword
        for keyword in candidates
        if (
            _NAMED_VALUE.search(lowercase)
            if keyword == _NAMED_VALUE_KEYWORD
            else keyword in lowercase
        )
    }


def _find_spans(text: str, keywords: Iterable[str]) -> Iterator[tuple[int, int]]:
    """Yield the start and end index of each secret. `keywords` are those that `text` may have."""
    if not (present := _find_keywords(text, keywords)):
        return
    for required, pattern in _PATTERNS:
        if not present.isdisjoint(required):
            yield from ((match.end(1), match.end()) for match in pattern.finditer(text))
    if _NAMED_VALUE_KEYWORD in present:
        yield from (m.span(4) for m in _ASSIGNMENT.finditer(text) if _is_secret_assignment(m))


def _is_secret_assignment(match: re.Match[str]) -> bool:
    name, value = match[1], match[4]
    if (match["flag"] and not name.startswith("--")) or value.startswith(("--", REDACTED)):
        return False
    name = name.lstrip("-")
    if _DECIMAL.fullmatch(value) or (value.isdigit() and not _SECRET_NAME.search(name)):
        return False  # A metric, such as kl_token.
    if name.lower() in _BARE_NAMES and not match["flag"]:  # As in "Missing key: lm_head".
        return bool(_IDENTIFIER.fullmatch(value.rstrip(").;")) and _RANDOM.search(value))
    return _is_secret_setting(name, value)


def redact_tree(value: Any, name: str = "") -> Any:
    """Redact nested settings. `name` is the path of `value`, which can mark it as a secret."""
    if isinstance(value, dict):
        return {key: redact_tree(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_tree(item, name) for item in value]
    if isinstance(value, str):
        return REDACTED if _is_secret_setting(name, value) else redact_text(value)
    return REDACTED if _is_secret_number(name, value) else value


def register_config_secrets(value: Any, name: str = "") -> None:
    """Register the secrets in the settings `value`, since errors may quote one without its name."""
    if isinstance(value, dict):
        for key, item in value.items():
            register_config_secrets(item, f"{name}.{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            register_config_secrets(item, name)
    elif isinstance(value, str) or _is_secret_number(name, value):
        value = str(value)
        register_secrets({value} if _is_secret_setting(name, value) else ())
        register_secrets(find_secrets(value))


def _is_secret_setting(name: str, text: str) -> bool:
    if "webhook" in name.rpartition(".")[2].lower() and " " in text and "/" not in text:
        return False  # A status message about a webhook, not its URL.
    if _SECRET_NAME.search(name):
        return bool(text)
    if _KEY_WORD.search(name.lower()) and not _KEY_NAME.search(name.lower()):
        return (
            " " not in text
            and not text.startswith(_NON_SECRET_PREFIXES)
            and bool(_RANDOM.search(text))
        )
    is_markup = text.startswith(("<", "[")) or " " in text
    is_short_word = len(text) < _MIN_SECRET_LENGTH and not text.strip(string.ascii_letters + "_.")
    return _is_key_name(name) and not is_markup and not is_short_word and len(text) > 3


def _is_key_name(name: str) -> bool:
    """Return True for names like openai_key and judgeToken, False for prompt_key and eos_token."""
    match = _KEY_NAME.search(name.lower())
    return bool(match) and not _NON_SECRET_QUALIFIERS.fullmatch(match[1])


def _is_secret_number(name: str, value: Any) -> bool:
    """A password of digits is parsed as a number."""
    return type(value) is int and abs(value) >= 1000 and bool(_SECRET_NAME.search(name))


@lru_cache(maxsize=1024)
def _is_secret_variable(name: str, value: str) -> bool:
    if name in ("PWD", "OLDPWD") or value.startswith(("/", "~/")):
        return False  # SSH_KEY and the like hold a path.
    return _is_secret_setting(name, value) and not (
        _WORDS.fullmatch(value) and not _SECRET_NAME.search(name)
    )


def _replace_secret(secret: str, text: str) -> str:
    """Replace `secret` in `text`.

    A secret that is a plain word is kept inside longer words and paths.
    """
    if not _WORDS.fullmatch(secret):
        return text.replace(secret, REDACTED)
    return re.sub(rf"(?<![\w/.-]){re.escape(secret)}(?![\w/-]|\.\w)", REDACTED, text)
