"""Finds presets, files and URLs, and follows `extends` and `!include`."""

import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

from grug.config.nearest import suggest
from grug.config.parsing.document import MAX_BYTES, MAX_DEPTH, Node, Subtree, decode_text, parse_file
from grug.errors import ConfigError

MAX_FILES = 64


@dataclass(frozen=True)
class _File:
    """A config file, on disk or at a URL."""

    location: str
    name: str
    """What origins and errors call it."""

    @property
    def identity(self) -> str:
        return self.location if "://" in self.location else os.path.realpath(self.location)


def presets() -> dict[str, Path]:
    """The presets beside grug's own code, so that no folder of the user's can shadow them."""
    here = Path(__file__).resolve().parents[1]
    folder = here / "presets" if (here / "presets").is_dir() else here.parent.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


class _Files:
    """Parses the files of one config, each only once."""

    def __init__(self, problems: list[str]) -> None:
        self._problems = problems
        self._reached: set[str] = set()
        self._parsed: dict[str, Subtree] = {}
        self._by_name: dict[str, _File] = {}

    def parse(self, file: _File, error_prefix: str, including: tuple[_File, ...] = ()) -> Subtree:
        _refuse_circle("!include", file, including, error_prefix)
        self._by_name[file.name] = file
        self._reached.add(file.identity)
        if len(self._reached) > MAX_FILES:
            word = "!include" if including else "extends"
            raise ConfigError(f"{error_prefix}{word} reaches more than {MAX_FILES} files, the limit for a config.")
        if len(including) > MAX_DEPTH:
            raise ConfigError(f"{error_prefix}!include is nested more than {MAX_DEPTH} levels deep, the limit.")

        def include(path: str, origin: str) -> Subtree:
            other = _beside(path, file, f"{origin}: ")
            included = self.parse(other, f"{origin}: ", (*including, file))
            if included.node.is_null:
                raise ConfigError(f"{origin}: {other.name} is empty. Give it settings, or remove the !include.")
            return included

        if file.identity not in self._parsed:
            text = decode_text(_read(file, error_prefix, may_be_preset=not including), file.name)
            self._parsed[file.identity] = parse_file(text, file.name, self._problems, include)
        return self._parsed[file.identity]

    def holding(self, node: Node) -> _File:
        return self._by_name[node.origin.rpartition(":")[0]]


def _refuse_circle(word: str, file: _File, chain: tuple[_File, ...], error_prefix: str) -> None:
    if any(file.identity == link.identity for link in chain):
        circle = " -> ".join(link.name for link in (*chain, file))
        raise ConfigError(f"{error_prefix}{word} goes in a circle: {circle}. Remove one link.")


def read_documents(source: str, problems: list[str]) -> list[Node]:
    """The documents that make up a config, weakest first, each without its `extends`."""
    documents: list[Node] = []
    seen: set[str] = set()
    files = _Files(problems)

    def visit(file: _File, chain: tuple[_File, ...], error_prefix: str) -> None:
        _refuse_circle("extends", file, chain, error_prefix)
        # Apply a base that two parents share only once, because a second time would undo the first parent.
        if file.identity in seen:
            return
        seen.add(file.identity)
        root = files.parse(file, error_prefix).node
        if root.is_null:
            raise ConfigError(f"{file.name}: is empty. Give it settings, such as `extends: tiny`.")
        if not isinstance(root.value, dict):
            raise ConfigError(f"{root.origin}: a config is a mapping of sections, such as `run: {{steps: 60}}`.")
        settings = dict(root.value)
        settings.pop("$schema", None)  # It tells an editor where the JSON Schema is.
        extends = settings.pop("extends", Node(None, root.origin))
        for parent in _as_list(extends):
            if not isinstance(parent.value, str):
                raise ConfigError(f"{parent.origin}: extends takes a preset, a path, or a list of them.")
            visit(_locate(parent.value, files.holding(parent)), (*chain, file), f"{parent.origin}: ")
        documents.append(Node(settings, root.origin))

    try:
        visit(_locate(source, None), (), "")
    except ConfigError as error:
        raise ConfigError(*problems, *error.problems) from None
    return documents


def _as_list(node: Node) -> list[Node]:
    if node.is_null:
        return []
    return node.value if isinstance(node.value, list) else [node]


def _locate(reference: str, referrer: _File | None) -> _File:
    preset = presets().get(reference)
    return _File(str(preset), preset.name) if preset else _beside(reference, referrer)


def _beside(reference: str, referrer: _File | None, error_prefix: str = "") -> _File:
    if not reference or "\0" in reference:
        raise ConfigError(f"{error_prefix}{reference!r} names no config. Give a preset, a path or a URL.")
    if "://" in reference:
        location = reference
    elif referrer and "://" in referrer.location and not reference.startswith(("/", "~")):
        scheme, _, path = referrer.location.partition("://")
        location = f"{scheme}://{posixpath.normpath(posixpath.join(posixpath.dirname(path), reference))}"
    else:
        location = os.path.join(os.path.dirname(referrer.location) if referrer else "", os.path.expanduser(reference))
    # A URL's user, password and query may be credentials, and names are stored with the run.
    return _File(location, re.sub(r"(?<=://)[^/]*@|\?.*", "", location) if "://" in location else location)


def _read(file: _File, error_prefix: str, *, may_be_preset: bool) -> bytes:
    try:
        if "://" not in file.location:
            with open(file.location, "rb") as stream:
                return stream.read(MAX_BYTES + 1)
        import fsspec

        filesystem, path = fsspec.core.url_to_fs(file.location)
        with filesystem.open(path, "rb") as stream:
            return stream.read(MAX_BYTES + 1)
    except FileNotFoundError:
        if not may_be_preset:
            advice = "The path after !include is relative to the file that has it."
            raise ConfigError(f"{error_prefix}{file.name}: no such file. {advice}") from None
        stem = Path(file.name).stem
        known = presets()
        advice = f"For a preset, give its name alone. {suggest(stem, known)}" if known else "Check the path."
        raise ConfigError(f"{error_prefix}{file.name}: no such file or preset. {advice}") from None
    except Exception as error:  # Each storage library has errors of its own.
        reason = getattr(error, "strerror", None) or str(error).replace(file.location, file.name)
        raise ConfigError(f"{error_prefix}{file.name}: cannot be read: {reason}") from None
