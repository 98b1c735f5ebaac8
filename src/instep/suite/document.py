"""A YAML file as plain data that remembers its lines.

Scalars stay the text that was typed, and the models convert them. So `1e-4` is a number where a number is wanted,
while the arguments `010`, `1.10` and `no` reach the script unchanged.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from instep.errors import InputError
from instep.text import decode

MAX_BYTES = 256 * 1024
MAX_VALUES = 100_000  # with aliases written out
MAX_CHARACTERS = 2_000_000  # likewise
MAX_DEPTH = 20
MAX_MERGE_DEPTH = 4

Place = tuple[str | int, ...]
_Entries = dict[str, tuple[ScalarNode, Node]]
_STANDARD_TAG = "tag:yaml.org,2002:"
_VERBATIM = {"args", "command", "env", "matrix"}  # here `null` is a word, and `{output}` is not a mapping


@dataclass
class Document:
    path: Path
    data: Any = None
    lines: dict[Place, int] = field(default_factory=dict)
    # An alias costs a few bytes and may stand for any amount, so the work is counted and none is done twice.
    _characters: int = 0
    _merges: int = 0
    _known_entries: dict[tuple[int, int], _Entries] = field(default_factory=dict)

    def line(self, place: Place) -> int:
        """The line of `place`, or of what encloses it."""
        while place and place not in self.lines:
            place = place[:-1]
        return self.lines.get(place, 1)

    def located(self, place: Place, message: str) -> str:
        return f"{self.path}, line {self.line(place)}: {message}"

    def _refuse(self, node: Node, message: str) -> InputError:
        return InputError(f"{self.path}, line {node.start_mark.line + 1}: {message}")

    def _text(self, node: ScalarNode) -> str:
        self._characters += len(node.value)
        if self._characters > MAX_CHARACTERS:
            raise self._refuse(node, f"with its aliases written out, a suite may hold {MAX_CHARACTERS:,} characters.")
        return str(node.value)

    def _plain(self, node: Node, place: Place) -> Any:
        self.lines.setdefault(place, node.start_mark.line + 1)
        if len(place) > MAX_DEPTH or len(self.lines) > MAX_VALUES:
            raise self._refuse(node, f"a suite may nest {MAX_DEPTH} deep and hold {MAX_VALUES:,} values.")
        if not str(node.tag).removeprefix(_STANDARD_TAG).isalpha():
            raise self._refuse(node, f"the tag {node.tag} is not supported. If it is text, put it in quotes.")
        verbatim = not _VERBATIM.isdisjoint(place)
        if isinstance(node, ScalarNode):
            is_null = node.tag == _STANDARD_TAG + "null"
            return None if is_null and (not verbatim or place[-1] in _VERBATIM) else self._text(node)
        if isinstance(node, SequenceNode):
            return [self._plain(item, (*place, index)) for index, item in enumerate(node.value)]
        assert isinstance(node, MappingNode)
        if verbatim and node.flow_style and len(node.value) == 1:
            key, value = node.value[0]
            if isinstance(key, ScalarNode) and value.value == "":
                return f"{{{self._text(key)}}}"
        entries = self._entries(node, depth=0)
        self.lines.update({(*place, name): key.start_mark.line + 1 for name, (key, _) in entries.items()})
        return {self._text(key): self._plain(value, (*place, name)) for name, (key, value) in entries.items()}

    def _entries(self, node: Node, depth: int) -> _Entries:
        """A mapping's own entries on top of those that it takes from others with `<<`."""
        if not isinstance(node, MappingNode) or depth > MAX_MERGE_DEPTH:
            raise self._refuse(node, f"`<<` takes mappings, which may take from others {MAX_MERGE_DEPTH} deep.")
        if (id(node), depth) in self._known_entries:
            return self._known_entries[id(node), depth]
        merged: _Entries = {}
        own: _Entries = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise self._refuse(key, "a key must be plain text. Put text that starts with `{` or `[` in quotes.")
            if key.tag == _STANDARD_TAG + "merge":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    merged = self._entries(source, depth + 1) | merged
                    self._merges += len(merged) + 1
                    if self._merges > 10 * MAX_VALUES:
                        raise self._refuse(key, "`<<` merges more than a suite may. Take from fewer mappings.")
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                raise self._refuse(key, f"`{key.value}` is already set on line {first}. Keep one of the two.")
            else:
                own[key.value] = (key, value)
        return self._known_entries.setdefault((id(node), depth), merged | own)


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than a suite may be ({MAX_BYTES // 1024} KiB). Use a matrix, or split it.")
    text = decode(content)
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = 2 * MAX_DEPTH
    try:
        root = yaml.compose(text)
    except MarkedYAMLError as error:
        raise InputError(_syntax_message(path, text, error)) from None
    except YAMLError:
        raise InputError(f"{path} holds control characters, so it is no YAML text. Save it as UTF-8.") from None
    document = Document(path)
    if not isinstance(root, MappingNode):
        raise InputError(f"{path} is not a suite: it has no `cases:`. `instep init SCRIPT` writes one to start from.")
    document.data = document._plain(root, ())
    return document


def _syntax_message(path: Path, text: str, error: MarkedYAMLError) -> str:
    mark = error.problem_mark or error.context_mark
    problem = str(error.problem).splitlines()[0]
    if "max" in problem and "depth" in problem:
        return f"{path}, line {mark.line + 1}: a suite may nest {MAX_DEPTH} deep."
    message = f"{path}, line {mark.line + 1}: not valid YAML: {problem}"
    if error.context_mark and error.context_mark.line != mark.line:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    if "\N{NO-BREAK SPACE}" in text:
        return f"{message}. The file holds no-break spaces, as text from a web page does: make them plain ones."
    if "\\t" in problem:
        return f"{message}. Indent with spaces, not tabs."
    return f"{message}. Check the indentation and brackets, and put text that holds `{{`, `: ` or `#` in quotes."
