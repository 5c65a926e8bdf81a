"""Checks the nodes of one layer against a schema, and collects every problem instead of stopping at the first."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from grug.config.env.secrets import looks_secret
from grug.config.parsing.decoding import key_data
from grug.config.parsing.document import MAX_DEPTH, Node, parse
from grug.config.parsing.draccus_types import TYPE_KEY
from grug.config.parsing.encoding import plain
from grug.config.parsing.kinds import VARIANT_FORMS, KeyPath, Kind, declared, unsupported_text
from grug.config.parsing.scalars import read_free_form, read_scalar
from grug.config.parsing.unknown_keys import unknown_key_advice
from grug.config.tree import NOT_UNICODE, Deferred, Entry, Leaf, Tree, as_text, is_unicode, merge, values
from grug.errors import ConfigError

MAX_PROBLEMS = 100
Complete = Callable[["Reader", Any, Kind, KeyPath, str], Any]


class Reader:
    """Reads nodes as the settings of one config class, and collects the problems that it finds.

    The methods that read return a Leaf or a Tree, or None after recording a problem. `complete` finishes a list's
    items, which no other layer adds to.
    """

    def __init__(self, schema: type, complete: Complete) -> None:
        self.schema, self._complete = schema, complete
        self.root = Kind("section", schema)
        self.level = 0
        """That of the layer that is being read. A stronger one has a higher level."""
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.invalid_sections: set[str] = set()
        """Top-level sections with a problem, on which further checks would mislead."""

    def trial(self) -> "Reader":
        """A reader with which to try something, whose findings count only once they are adopted."""
        reader = Reader(self.schema, self._complete)
        reader.level = self.level
        return reader

    def adopt(self, trial: "Reader") -> None:
        self.problems += trial.problems
        self.warnings += trial.warnings
        self.invalid_sections |= trial.invalid_sections

    def refuse(self, origin: str, path: KeyPath, message: str) -> None:
        self.problems.append(f"{origin}: {message}{'' if message.endswith(('.', '?')) else '.'}")
        self.invalid_sections.update(path[:1] or self.root.fields)
        if len(self.problems) >= MAX_PROBLEMS:
            raise ConfigError(*self.problems, f"Stopped after {len(self.problems)} problems.")

    def refuse_value(self, node: Node, path: KeyPath, reason: str) -> None:
        key = ".".join(path)
        if looks_secret(path[-1]):
            # A decoder's own message may repeat the value.
            return self.refuse(node.origin, path, f"{key} {reason.partition(': ')[0]}")
        shown = "" if isinstance(node.value, dict | list) else f"={_shown(node.value)}"
        return self.refuse(node.origin, path, f"{key}{shown} {reason}")

    def refuse_several(self, node: Node, path: KeyPath) -> None:
        self.refuse(node.origin, path, f"{'.'.join(path)} takes one value. Quote text that starts with {{ or [")

    def layer(self, node: Node, key: Sequence[str] = ()) -> Tree:
        """The settings of a whole document, or of one override."""
        return self._read_at_key(node, self.root, (), tuple(key)) or {}

    def complete(self, tree: Any, kind: Kind, path: KeyPath, origin: str) -> Any:
        return self._complete(self, tree, kind, path, origin)

    def _read_at_key(self, node: Node, kind: Kind, path: KeyPath, rest: KeyPath) -> Any:
        """Reads `node` as the value of the dotted key `rest`, inside the value at `path`."""
        if not rest:
            return self.read(node, kind, path)
        if len(path) + len(rest) > MAX_DEPTH + 1:
            return self.refuse(node.origin, path, f"a key is nested more than {MAX_DEPTH} levels deep, the limit")
        name, key = rest[0], ".".join(path)
        if not kind.takes_keys:
            return self.refuse(node.origin, path, f"{key} is one value and has no key {name}. Set {key} as a whole")
        if kind.form in VARIANT_FORMS:
            for name in reversed(rest):
                node = Node({name: node}, node.origin)
            return self.read(node, kind, path)
        if kind.form == "section":
            name = _key_of(name, kind)
            if name not in kind.fields:
                advice = unknown_key_advice(self.root, kind, path, name, rest[1:])
                return self.refuse(node.origin, path, f"unknown key {'.'.join((*path, name, *rest[1:]))}. {advice}")
        elif not is_unicode(name):
            return self.refuse(node.origin, path, f"a key of {key} {NOT_UNICODE}")
        elif kind.key is not None:
            try:
                name = as_text(plain(key_data(name, kind.key)))
            except ValueError as error:
                return self.refuse(node.origin, path, f"the key {_shown(name)} of {key} {error}")
        inner = kind.fields[name] if kind.form == "section" else kind.item
        child = self._read_at_key(node, inner, (*path, name), rest[1:])
        return None if child is None else {name: child}

    def read(self, node: Node, kind: Kind, path: KeyPath) -> Any:
        key = ".".join(path)
        if kind.form == "unsupported":
            return self.refuse(node.origin, path, f"{key}: {unsupported_text(kind)}")
        if isinstance(node.value, ValueError):
            return self.refuse(node.origin, path, f"{key} {node.value}")
        if node.from_command_line and (kind.takes_keys or kind.takes_items) and node.value.lstrip()[:1] in ("[", "{"):
            try:
                node = parse(node.value, node.origin, self.problems, lines=False)
            except ConfigError as error:
                # A union or a decoder may take it as text.
                if kind.form not in ("union", "decoded"):
                    return self.refuse(node.origin, path, key + error.problems[0].removeprefix(f"{node.origin}:"))
                node = replace(node, from_command_line=False)
        if node.is_null:
            return self._read_null(node, kind, path)
        if kind.form == "registry" and not isinstance(node.value, dict):
            return self.refuse(node.origin, path, f"{key} holds keys, not one value. To choose, set {key}.{TYPE_KEY}")
        if kind.form in VARIANT_FORMS:
            return Deferred((Entry(self.level, node),), node.origin)
        if isinstance(node.value, dict) and kind.takes_keys:
            return self._read_mapping(node, kind, path)
        if kind.form == "list" or (kind.form == "any" and isinstance(node.value, list)):
            return self._read_list(node, kind, path)
        if kind.form in ("section", "mapping"):
            return self.refuse(node.origin, path, f"{key} holds keys, not one value. Set {key}.KEY")
        if isinstance(node.value, dict | list):
            return self.refuse_several(node, path)
        try:
            if kind.form == "any":
                return Leaf(read_free_form(node.value, unquoted=node.unquoted), node.origin)
            return Leaf(read_scalar(node.value, kind), node.origin)
        except ValueError as error:
            return self.refuse_value(node, path, str(error))

    def _read_null(self, node: Node, kind: Kind, path: KeyPath) -> Any:
        key = ".".join(path)
        if node.value == "" and path[:-1] in (("env",), ("workers", *path[1:2], "env")):
            return self.refuse(node.origin, path, f'{key} has no value. Write "" for empty text, or null to remove it')
        if (
            kind.form in ("section", "mapping", "registry")
            and not node.from_command_line
            and (node.value == "" or not kind.optional)
        ):
            return None
        if kind.optional:
            return Leaf(None, node.origin)
        advice = "Write [] for an empty list" if kind.form == "list" else "Give it a value, or leave the key out"
        return self.refuse(node.origin, path, f"{key} cannot be null. {advice}")

    def _read_mapping(self, node: Node, kind: Kind, path: KeyPath) -> Tree:
        tree: Tree = {}
        for name, child in node.value.items():
            # Split a section's keys at dots. A mapping's keys are the user's own text, and may hold dots.
            rest = tuple(name.split(".")) if kind.form == "section" else (name,)
            self.add_keys(tree, self._read_at_key(child, kind, path, rest) or {}, path, child.origin)
        return tree

    def add_keys(self, tree: Tree, more: Tree, path: KeyPath, origin: str) -> None:
        """Adds what the same file says in another place, where a key may not come again."""
        for name, child in more.items():
            if name not in tree:
                tree[name] = child
            elif isinstance(tree[name], dict) and isinstance(child, dict):
                self.add_keys(tree[name], child, (*path, name), origin)
            elif _has_deferred_keys(tree[name]) and _has_deferred_keys(child):
                tree[name] = merge(tree[name], child)
            else:
                first = f", first given at {tree[name].origin}" if isinstance(tree[name], Leaf) else ""
                self.refuse(origin, path, f"duplicate key {'.'.join((*path, name))}{first}. Keep one")

    def _read_list(self, node: Node, kind: Kind, path: KeyPath) -> Any:
        key, nodes = ".".join(path), node.value
        if isinstance(nodes, dict):
            return self.refuse(node.origin, path, f"{key} takes a list, such as [a, b]")
        if not isinstance(nodes, list):
            # One value stands for a list of one, unless it may have been meant as several.
            several = r"^$|\s" if path in (("run", "command"), ("alerts", "command")) else r"^$|,"
            if isinstance(nodes, str) and re.search(several, re.sub(r"\{[^{}]*\}", "_", nodes)):
                return self.refuse(node.origin, path, f"{key} takes a list. Write [a, b], or ['a, b'] for one item")
            nodes = [node]
        if kind.members and len(nodes) != len(kind.members):
            return self.refuse(node.origin, path, f"{key} takes a list of {len(kind.members)}, and has {len(nodes)}")
        items, problems = [], len(self.problems)
        for index, child in enumerate(nodes):
            place, inner = (*path, str(index)), kind.item_at(index)
            if inner.cls is str and not inner.optional and child.unquoted:
                child = Node(child.value, child.origin)
            item = self.read(child, inner, place)
            if item is None and inner.form in ("section", "mapping"):
                item = {}
            elif item is None and inner.form == "registry" and len(self.problems) == problems:
                item = self.read(Node({}, child.origin), inner, place)
            if item is not None and (item := self.complete(item, inner, place, child.origin)) is not None:
                items.append(values(item))
        # With an item missing, the others would be taken for their neighbours' types.
        return None if kind.members and len(items) < len(nodes) else Leaf(items, node.origin)


def _key_of(name: str, section: Kind) -> str:
    """A dash may stand for an underscore, and draccus writes a field's name where grug writes its key."""
    if (name := name.replace("-", "_")) in section.fields:
        return name
    return next((key for key, field in declared(section.cls).items() if field.name == name), name)


def _has_deferred_keys(setting: Any) -> bool:
    return isinstance(setting, Deferred) and isinstance(setting.value[-1].node.value, dict)


def _shown(value: Any) -> str:
    text = value if isinstance(value, str) and re.fullmatch(r"[!-~]+", value) else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
