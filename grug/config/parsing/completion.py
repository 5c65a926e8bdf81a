"""Finishes a tree once every layer is in it: settles the variants, fills in defaults, and finds what is missing."""

from typing import Any

from grug.config.parsing import variants
from grug.config.parsing.encoding import left_to_class, storable_defaults
from grug.config.parsing.kinds import KeyPath, Kind
from grug.config.parsing.objects import from_python
from grug.config.parsing.reader import Reader
from grug.config.tree import DEFAULT, Deferred, Entry


def complete(reader: Reader, tree: Any, kind: Kind, path: KeyPath, origin: str) -> Any:
    """Returns None after recording a problem. `origin` is the place to blame for a key that is missing."""
    if isinstance(tree, Deferred):
        return variants.settle(reader, tree.value, kind, path)
    if not isinstance(tree, dict):
        return tree
    if kind.form == "section":
        kinds, tree = kind.fields, _with_defaults(reader, tree, kind, path, origin)
    else:
        kinds = dict.fromkeys(tree, kind.item)
    done = {name: complete(reader, child, kinds[name], (*path, name), origin) for name, child in tree.items()}
    return {name: child for name, child in done.items() if child is not None}


def _with_defaults(reader: Reader, tree: dict[str, Any], section: Kind, path: KeyPath, origin: str) -> dict[str, Any]:
    defaults, result = storable_defaults(section), {}
    for name, kind in section.fields.items():
        place, child = (*path, name), tree.get(name)
        if name in defaults and child is None:
            child = reader.read(from_python(defaults[name], kind, DEFAULT), kind, place)
        elif defaults.get(name) is not None and isinstance(child, Deferred):
            # It may be what says which choice these keys belong to.
            default = Entry(-1, from_python(defaults[name], kind, DEFAULT))
            child = Deferred((default, *child.value), child.origin)
        elif child is None and name in left_to_class(section):
            continue
        elif child is None and kind.form == "section":
            child = {}
        elif child is None and place[0] not in reader.invalid_sections:
            reader.refuse(origin, ("", *place), f"{'.'.join(place)} has no default. Give it a value")
        result[name] = child
    return result
