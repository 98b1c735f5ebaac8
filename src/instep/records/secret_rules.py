"""Which values are secrets: by the name that they are given under, or by their shape."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

Named = tuple[str, str]  # a secret's name, which may be empty, and its value

# These let one run programs as the user, so no training inherits them.
SERVER_PASSWORDS = ("PREFECT_API_AUTH_STRING", "PREFECT_SERVER_API_AUTH_STRING")
# Stands for a variable's value in a command or an argument, so that a suite file needn't hold it.
PLACEHOLDER = re.compile(r"\{secret:(\w+)\}")

_URL_PASSWORD = (
    r"://[^\s/:@'\"\[]*:(?P<password>(?!\d+/|\$[{(]|\$[A-Z_]+@|\{secret:)(?:[^\s/'\"]+|[^\s@'\"]{1,200}))@(?!sha256:)"
)
_ISSUED = (
    r"hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|wandb_v1_\w{30,}"
    r"|sk-(?<![\w-]sk-)(?=[\w-]*[A-Za-z0-9]{20})[\w-]{32,}|xox[abeprs]-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}"
    r"|eyJ(?<![\w-]eyJ)[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}|instep:[0-9a-f]{48}"
)
# What is a secret wherever it stands, even if the script read it from a file. The group that matches is the secret.
SHAPES = [
    re.compile(_URL_PASSWORD),
    re.compile(r"://(?P<token>(?=[\w-]*\d)[\w-]{20,})@[\w.-]+\b(?<!\.windows\.net)(?![\w.-])"),
    re.compile(r"[?&](?i:(?:[a-z-]+[_-])?(?:token|signature|secret|password|api_?key)|sig)=(?P<token>[\w%.~+/=-]{8,})"),
    re.compile(r"Bearer (?P<token>(?=[\w.~+/-]*\d)[\w.~+/=-]{8,})"),
    re.compile(r"hooks\.slack\.com/services/(?P<token>[\w/]{20,})"),
    re.compile(rf"(?P<token>{_ISSUED})"),
]
# In a command, but not in all that a script prints.
_COMMAND_SHAPES = [
    re.compile(r"(?i:authorization)['\"]?: *['\"]?(?i:bearer|basic|token) +(?P<token>[\w.~+/=-]+)"),
    re.compile(r"\bwandb +login +(?:--\S+ +)*(?P<token>\w[\w-]{7,})"),
    re.compile(r"\bcurl\b[^;&|\n]*? (?:-u|--user)[ =]['\"]?[^\s:]+:(?P<password>[^\s'\"]+)"),
]

# NAME=VALUE, NAME: VALUE and --NAME VALUE, as shells, JSON and YAML spell them.
_SETTING = re.compile(
    r"(?<![\w.-])(?!(?<=\{)secret:\w+\})(?=[\w.-]*(?i:key|token|secret|pass|pw|pat|auth|cred|cookie|sig))"
    r"""(?:(?P<name>[\w.-]+)\\?["']?[ \t]*[=:][ \t]*|(?P<option>--?\w[\w.-]*)["']?[,\s]+(?:\\\n\s*|- )?)"""
)
_VALUE = re.compile(
    r"""\\?"(?P<double>[^"\n]*?)\\?"|'(?P<single>[^'\n]*)'"""
    r"""|["']?(?P<bare>(?:\\[ ;&|]|(?!,[\s-]|,[\w.-]+[=:])[^\s"';&|])*)"""
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

# These are matched against a name's words, in lower case and joined by single spaces.
_SERVICE = "api|access|auth|secret|private|hf|hub|wandb|comet|neptune|openai|github|aws|client|license|account"
_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secret|credentials?|\bauth( string)?|authorization|^token)$"
    rf"|\b({_SERVICE}) ?(key|token)s?$|\b(db|database|mysql|redis|smtp|ftp|proxy|user|admin) ?(pass|pwd|pw)$"
)
_TOKEN_NAME = re.compile(r"token$|\b(token|secret|password|api key) (value|string|read|write|prod|dev|ro|rw|base)$")
_MAYBE_NAME = re.compile(r"(key|token)\b|\b(secret|password|pass|pwd|pat|auth|creds|cookie|sig|signature)\b")
_NAMES_SOMETHING_ELSE = re.compile(r"\b(file|path|dir|folder|name|id|ids|url|uri|type|sock|model|dataset|column)$")
_ORDINARY_NAME = re.compile(
    r"\b(pad|padding|eos|bos|eot|eod|unk|sep|cls|class|mask|special|start|end|stop|blank|image|video|audio|lang|"
    r"prefix|suffix|placeholder|initializer|instance|trigger|pool|pooling|first|last|next|per|by|max|min|num) ?token$"
    r"|\b(sort|cache|metric|monitor|label|target|input|output|text|data|state|group|partition|primary|object) key$"
)
_SWITCH = re.compile(r"(no|use|with|without|ask|enable|disable|require|skip) ")

_NO_VALUE = re.compile(
    r"(?is).{0,3}|true|false|none|null|auto|default|empty|(en|dis)abled|bearer|basic|\*+|--?[a-z][a-z_-]*(=.*)?"
    r"|<.*>|\[\w+\]|\{[\w:-]*\}?|\$[{(].*|(?-i:\$[A-Z_][A-Z0-9_]*)|(~|\.\.?)/.*|\S+\.(py|sh|json|ya?ml|txt|pem|key)"
)
_NUMBER = re.compile(r"[-+]?(\d{1,7}|\d*\.\d+)(e[-+]?\d+)?")
# What a key to a dictionary looks like: a word, a metric, a tensor or a file.
_IDENTIFIER = re.compile(
    r"^([A-Za-z][a-z]{,10}|[a-z]+(-[a-z]+)+|(?!.*\d{3})[a-z][a-z\d]*([_./][a-z\d]+)+)$|(?i:loss|accura|weight)|\s"
)
_RANDOM = re.compile(
    r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])(?![a-z]+\d+[a-z]?\b)[A-Za-z0-9]{12}|[a-z]{16}\d|[0-9a-f-]{36}"
)


def is_plain(value: str) -> bool:
    """Whether the value may well turn up in text that has nothing to do with it, as `test` or `1234` would."""
    return len(value) < 4 or bool(_NUMBER.fullmatch(value)) or (len(value) < 8 and value.isalpha())


def is_secret(name: str, value: str) -> bool:
    words = " ".join(_WORD.findall(name)).lower()
    if _NO_VALUE.fullmatch(value) or _NAMES_SOMETHING_ELSE.search(words):
        return False
    if _SWITCH.match(words) or _ORDINARY_NAME.search(words):
        named = "auth" in words and bool(_RANDOM.search(value))
    elif _SECRET_NAME.search(words):
        named = "pass" in words or not _NUMBER.fullmatch(value)
    elif _TOKEN_NAME.search(words) or (words == "pwd" and not value.startswith("/")):
        named = not is_plain(value)
    elif words == "key" or (name.isupper() and words.endswith(" key")):
        named = bool(_RANDOM.search(value)) or not (is_plain(value) or _IDENTIFIER.search(value))
    else:
        named = bool(_MAYBE_NAME.search(words) and _RANDOM.search(value)) and not re.search(r"[\s.]", value)
    return named and not (value.startswith("/") and os.path.exists(value))


def by_shape(text: str, shapes: Sequence[re.Pattern[str]] = SHAPES) -> Iterator[Named]:
    for shape in shapes:
        for found in shape.finditer(text):
            yield str(found.lastgroup), found[1]


def in_text(text: str) -> Iterator[Named]:
    """The secrets in a line of shell, a URL, or settings in JSON or YAML."""
    yield from by_shape(text, [*SHAPES, *_COMMAND_SHAPES])
    for found in _SETTING.finditer(text):
        name = found["name"] or found["option"]
        given = _VALUE.match(text, found.end())
        value = (given["double"] or given["single"] or (given["bare"] or "").rstrip(",:)]}`")) if given else ""
        if is_secret(name, value):
            yield from {(name, value), (name, re.sub(r"\\(.)", r"\1", value))}  # as typed, and as a shell passes it on


def in_settings(words: Sequence[str], env: Mapping[str, str]) -> Iterator[Named]:
    """The secrets in a program's arguments and variables."""
    for name, value in env.items():
        yield from [(name, value)] if is_secret(name, value) else in_text(value)
    for word, following in pairwise([*words, ""]):
        name, equals, value = word.partition("=") if "=" in word else (word, "", following)
        whole = word.startswith("-") or (equals and not re.search(r"[\s;]", value))  # or it is a line of shell
        if whole and re.fullmatch(r"[\w.+/@-]+", name) and is_secret(name, value):
            yield name, value
        yield from in_text(word)
    yield from by_shape(" ".join(words), _COMMAND_SHAPES)
