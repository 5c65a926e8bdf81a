"""Parses YAML and JSON into a tree of text with line numbers. Types come later, from the schema."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from grug.errors import ConfigError

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_EXPANDED_TEXT = 16 * MAX_BYTES

_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null", "map", "seq")}
_TEXT_TAGS = {"tag:yaml.org,2002:str", "!"}
_PASTE_MISTAKES = {
    r"^\s*```": "is a Markdown fence. Remove it",
    r"(^|\s)(//|/\*)": "has a comment in JavaScript's style. Start comments with #",
    "\xa0": "has a no-break space, as text copied from a web page does. Type a plain space",
    r"^ *\t[^\"]*$": "is indented with a tab. Use spaces",
}


@dataclass(frozen=True)
class Node:
    """A value as it was written, before it is checked against the schema."""

    value: Any
    """Text, a list of nodes, a dict of nodes, or a value that came from Python."""
    origin: str
    unquoted: bool = False
    """Text without quotes, which may therefore spell null."""
    from_command_line: bool = False
    """On the command line only `null` means null. `~` and the empty string are text."""
    whole: bool = False
    """It has every key of its section, as an object or a stored config has."""
    cls: type | None = None
    """The class of the object that it was made from."""

    @property
    def is_null(self) -> bool:
        spellings = ("null",) if self.from_command_line else ("", "~", "null", "Null", "NULL")
        return self.value is None or (self.unquoted and self.value in spellings)


class Subtree(NamedTuple):
    """What an alias or an `!include` stands for, with the sizes that count towards the limits wherever it is used."""

    node: Node
    values: int
    characters: int
    height: int


Include = Callable[[str, str], Subtree]
"""Is given the path after an `!include`, and the place of that line."""


def decode_text(data: bytes, name: str) -> str:
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{name}: is larger than {MAX_BYTES // 2**20} MiB, the limit for a config. Is it one?")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{name}:{line}: is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def parse(text: str, name: str, problems: list[str], *, lines: bool = True) -> Node:
    """Reads one document. Faults that leave the rest readable go to `problems`, and others are raised."""
    return parse_file(text, name, problems, None, lines=lines).node


def parse_file(text: str, name: str, problems: list[str], include: Include | None, *, lines: bool = True) -> Subtree:
    import yaml

    if text.lstrip().startswith("{"):
        text = re.sub(r"\\\\|\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", _join_surrogates, text, flags=re.I)
    builder = _Builder(name, problems, lines, include)
    try:
        node = builder.document(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
        return Subtree(node, builder.values, builder.characters, max(builder.deepest - 1, 0))
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # The scanner reads ahead, and can meet its own limit first.
            builder.check_limits(builder.place(error.problem_mark), 0, 0, MAX_DEPTH + 1)
        # PyYAML's own message quotes the line, which may hold a secret.
        context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        raise ConfigError(
            f"{builder.place(error.problem_mark)}: is not valid YAML or JSON: {error.problem}{context}. "
            + _syntax_advice(text, error.problem_mark.line if error.problem_mark else 0)
        ) from None
    except (yaml.YAMLError, UnicodeError):
        raise ConfigError(f"{name}: holds control characters or bytes that are not text. Remove them.") from None


def _syntax_advice(text: str, index: int) -> str:
    # The parser often notices a fault only a line or two after it.
    lines = list(enumerate(text.splitlines(), start=1))[max(index - 2, 0) : index + 1]
    for number, line in reversed(lines):
        for pattern, advice in _PASTE_MISTAKES.items():
            if re.search(pattern, line):
                return f"Line {number} {advice}."
    return "Indent with spaces, and quote text that holds ': ' or starts with a symbol."


def _join_surrogates(match: re.Match[str]) -> str:
    # JSON writes a character beyond U+FFFF as a pair of escapes, which YAML refuses.
    return f"\\U{ord(bytes.fromhex(match[1] + match[2]).decode('utf-16-be')):08x}" if match[1] else match[0]


class _Builder:
    """Builds nodes from parser events. It counts the size of each alias without expanding it, to refuse YAML bombs."""

    def __init__(self, name: str, problems: list[str], lines: bool, include: Include | None) -> None:
        self.name, self.problems, self.lines, self.include = name, problems, lines, include
        self.anchors: dict[str, Subtree] = {}
        self.values = self.characters = self.deepest = 0

    def place(self, mark: Any) -> str:
        return f"{self.name}:{mark.line + 1}" if self.lines and mark else self.name

    def document(self, events: Iterator[Any]) -> Node:
        documents = []
        for event in events:
            if _event_type(event) == "DocumentStart":
                node = self.node(next(events), events, 1)
                if not node.is_null:
                    documents.append(node)
                if len(documents) > 1:
                    raise ConfigError(f"{node.origin}: a second document starts here. Keep one, or use extends.")
        return documents[0] if documents else Node(None, self.name)

    def check_limits(self, origin: str, values: int, characters: int, depth: int) -> None:
        """Adds to the document's totals, and raises if one passes its limit."""
        self.values += values
        self.characters += characters
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise ConfigError(f"{origin}: is nested more than {MAX_DEPTH} levels deep, the limit for a config.")
        if self.values > MAX_VALUES or self.characters > MAX_EXPANDED_TEXT:
            raise ConfigError(
                f"{origin}: with its aliases expanded and its files included, this passes the limit of "
                f"{MAX_VALUES:,} values or {MAX_EXPANDED_TEXT // 2**20} MiB of text for a config."
            )

    def node(self, event: Any, events: Iterator[Any], depth: int) -> Node:
        origin = self.place(event.start_mark)
        if _event_type(event) == "Alias":
            if event.anchor not in self.anchors:
                raise ConfigError(f"{origin}: this alias names no complete anchor. Quote text that starts with *.")
            return self.insert(self.anchors[event.anchor], origin, depth)
        if event.tag == "!include" and self.include is not None:
            if _event_type(event) != "Scalar" or not event.value:
                raise ConfigError(f"{origin}: !include takes the path of one file.")
            included = self.include(event.value, origin)
            if event.anchor:
                self.anchors[event.anchor] = included
            return self.insert(included, origin, depth)
        if event.tag is not None and event.tag not in _PLAIN_TAGS | _TEXT_TAGS:
            tags = "no tags but !include" if self.include else "no tags"
            self.problems.append(f"{origin}: a config is plain data and takes {tags}. Quote text that starts with !.")
        values, characters, deepest = self.values, self.characters, self.deepest
        self.deepest = 0
        self.check_limits(origin, 1, len(getattr(event, "value", "")), depth)
        if _event_type(event) == "Scalar":
            node = Node(event.value, origin, unquoted=not event.style and event.tag not in _TEXT_TAGS)
        else:
            children = []
            while _event_type(child := next(events)) not in ("SequenceEnd", "MappingEnd"):
                children.append(self.node(child, events, depth + 1))
            node = Node(children if _event_type(event) == "SequenceStart" else self.mapping(children), origin)
        if event.anchor:
            sizes = self.values - values, self.characters - characters, self.deepest - depth
            self.anchors[event.anchor] = Subtree(node, *sizes)
        self.deepest = max(self.deepest, deepest)
        return node

    def insert(self, subtree: Subtree, origin: str, depth: int) -> Node:
        self.check_limits(origin, subtree.values, subtree.characters, depth + subtree.height)
        return subtree.node

    def mapping(self, children: list[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                self.problems.append(f"{key.origin}: a key must be text. Quote a value that starts with {{ or [.")
            elif key.value == "<<" and key.unquoted:
                for source in value.value if isinstance(value.value, list) else [value]:
                    if isinstance(source.value, dict):
                        inherited |= {name: node for name, node in source.value.items() if name not in inherited}
                    else:
                        self.problems.append(f"{key.origin}: << merges a mapping or a list of mappings.")
            elif key.value in own:
                self.problems.append(
                    f"{key.origin}: duplicate key {key.value}, first given at {own[key.value].origin}. Keep one."
                )
            else:
                own[key.value] = replace(value, origin=key.origin)
        return inherited | own


def _event_type(event: Any) -> str:
    return type(event).__name__.removesuffix("Event")
