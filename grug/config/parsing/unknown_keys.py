"""Advice for a key that does not exist. It names only keys that do."""

from grug.config.nearest import nearest
from grug.config.parsing.kinds import KeyPath, Kind, keys_of


def nearest_key(key: str, schema: type) -> str | None:
    """The key that was probably meant: the same name in another section, or the closest spelling."""
    root = Kind("section", schema)
    *path, name = key.split(".")
    siblings = [other.rpartition(".")[2] for other in keys_of(root) if other.split(".")[:-1] == path]
    return _suggestion(root, tuple(path), siblings, name, ())


def unknown_key_advice(root: Kind, section: Kind, path: KeyPath, name: str, rest: KeyPath) -> str:
    """For `name`, with `rest` after it, in the section at `path`."""
    match = nearest(name, section.fields, 0.75)
    if match and rest and section.fields[match].form == "section":
        # Both parts may be misspelt.
        inner = nearest(".".join(rest), keys_of(section.fields[match]), 0.75)
        rest = tuple(inner.split(".")) if inner and not _exists(section.fields[match], rest) else rest
    names = [key for key, kind in section.fields.items() if _exists(kind, rest)]
    if match := _suggestion(root, path, names, name, rest):
        return f"Did you mean {match}?"
    return f"{'.'.join(path) or 'A config'} has: {', '.join(section.fields)}."


def _suggestion(root: Kind, path: KeyPath, siblings: list[str], name: str, rest: KeyPath) -> str | None:
    if match := nearest(name, siblings, 0.75):
        return ".".join((*path, match, *rest))
    keys = [(*key.split("."), *rest) for key in keys_of(root) if key.rpartition(".")[2] == name]
    if moved := [".".join(key) for key in keys if _exists(root, key) and key != (*path, name, *rest)]:
        return nearest(".".join((*path, name, *rest)), moved, 0)
    if name.isupper() and not rest:
        # In a group of workers, it is that group's.
        return ".".join((*path, "env", name) if "env" in siblings else ("env", name))
    match = nearest(name, siblings, 0.5)
    return match and ".".join((*path, match, *rest))


def _exists(kind: Kind, key: KeyPath) -> bool:
    if not key:
        return True
    if kind.form == "section":
        inner = kind.fields.get(key[0].replace("-", "_"))
        return inner is not None and _exists(inner, key[1:])
    return _exists(kind.item, key[1:]) if kind.form == "mapping" else kind.takes_keys
