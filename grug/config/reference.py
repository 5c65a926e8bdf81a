"""The reference page and the JSON Schema, both made from the dataclasses."""

import contextlib
import dataclasses
import enum
import json
from collections.abc import Mapping
from typing import Any

from grug.config.catalog import by_section, known_choices, meaning_of, settings_of, value_text, values_of, with_units
from grug.config.parsing.draccus_types import TYPE_KEY, is_one_word
from grug.config.parsing.kinds import VARIANT_FORMS, Kind
from grug.config.parsing.scalars import BOOLEANS, NUMBER
from grug.config.parsing.type_names import type_text
from grug.config.schema import LaunchConfig
from grug.config.units import DURATION_PATTERN, SIZE_PATTERN, ByteSize, Duration
from grug.errors import ConfigError

Json = dict[str, Any]

_HEADER = """\
# Settings

Every key of a config. [Configs](../guides/config.md) says how values are written and which layer wins.
`scripts/generate-reference` writes this page from the dataclasses, so make changes there.
"""
# An editor reads 1.10 and true as a number and a boolean, so a text setting must accept those types too.
_ANY_SCALAR = ["string", "number", "boolean"]
_ANYTHING = "#/definitions/anything"


def generated_files() -> dict[str, str]:
    """The text of each generated file, by its path in the repository."""
    return {
        "docs/reference/settings.md": reference_page(LaunchConfig),
        "docs/config.schema.json": json.dumps(json_schema(LaunchConfig), indent=2) + "\n",
    }


def reference_page(schema: type) -> str:
    blocks = [_HEADER.rstrip()]
    for section, settings in by_section(settings_of(schema)):
        blocks += [f"## {section.key}", section.meaning] if section else ["## Top level"]
        cells = [(f"`{s.key}`", type_text(s.kind), f"`{value_text(s.value, s.kind)}`", s.meaning) for s in settings]
        rows = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in cells]
        if rows:
            blocks.append("\n".join(["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows]))
    return "\n\n".join(filter(None, blocks)) + "\n"


def json_schema(schema: type[LaunchConfig] = LaunchConfig) -> Json:
    """The JSON Schema of a config class's files, as people type them.

    Checks that need several settings or several layers are left to `grug plan`.
    """
    if not (isinstance(schema, type) and issubclass(schema, LaunchConfig)):
        raise ConfigError(f"json_schema takes LaunchConfig or a subclass of it, not {type(schema).__name__}.")
    root = _section(Kind("section", schema), None, "#", ())
    own = {
        "$schema": {"type": "string"},
        "extends": {
            "description": "A preset, a path relative to this file, or a list of them. Later ones win.",
            "type": ["string", "array", "null"],
            "items": {"type": "string"},
        },
    }
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "grug config"}
    return header | root | {"type": "object", "properties": own | root["properties"], "definitions": {"anything": {}}}


def _section(section: Kind, instance: Any, pointer: str, ancestors: tuple[type, ...]) -> Json:
    if section.cls in ancestors:
        return {"type": ["object", "null"]}
    values = values_of(section.cls, instance)
    properties: Json = {}
    dotted: dict[str, str] = {}
    for name, kind in section.fields.items():
        if kind.form == "unsupported":
            continue
        here, value = f"{pointer}/properties/{name}", values.get(name, dataclasses.MISSING)
        described: Json = {"description": meaning_of(section.cls, name)}
        if kind.form not in ("section", "registry") and value is not dataclasses.MISSING:
            with contextlib.suppress(ValueError):
                described["default"] = with_units(value, kind)
        properties[name] = described | _value(kind, value, here, (*ancestors, section.cls))
        if kind.form in VARIANT_FORMS and kind.takes_keys:
            # What a dotted key under it means depends on the choice.
            properties[name]["patternProperties"] = {}
        dotted |= _other_spellings(name, properties[name], here)
    patterns = {f"^{pattern}$": {"$ref": target} for pattern, target in dotted.items() if pattern not in properties}
    result = {"type": ["object", "null"], "properties": properties, "additionalProperties": False}
    return result | ({"patternProperties": patterns} if patterns else {})


def _other_spellings(name: str, schema: Json, pointer: str) -> dict[str, str]:
    """Patterns for a key with dashes, and for the dotted keys under it, each with the place of its schema."""
    spelling = name.replace("_", "[-_]")
    found = {spelling: pointer}
    for child, inner in schema.get("properties", {}).items():
        below = _other_spellings(child, inner, f"{pointer}/properties/{child}")
        found |= {f"{spelling}\\.{pattern}": target for pattern, target in below.items()}
    if isinstance(schema.get("additionalProperties"), dict):
        inner = schema["additionalProperties"]
        if "properties" in inner:
            below = _other_spellings("", inner, f"{pointer}/additionalProperties")
            found |= {f"{spelling}\\.[^.]+{pattern}": target for pattern, target in below.items()}
        else:
            found[f"{spelling}\\..+"] = f"{pointer}/additionalProperties"
    if schema.get("patternProperties") == {}:
        found[f"{spelling}\\..+"] = _ANYTHING
    return found


def _value(kind: Kind, default: Any, pointer: str, ancestors: tuple[type, ...]) -> Json:
    null = ["null"] if kind.optional else []
    if kind.form == "any":
        return {}
    if kind.form == "section":
        return _section(kind, default, pointer, ancestors)
    if kind.form == "registry":
        return _registry(kind, default, pointer, ancestors)
    if kind.form == "union":
        members = [_value(each, default, f"{pointer}/anyOf/{n}", ancestors) for n, each in enumerate(kind.members)]
        return {"anyOf": [*members, *([{"type": "null"}] if kind.optional else [])]}
    if kind.form == "decoded":
        return _decoded(kind)
    if kind.form == "list" and kind.members:
        items = [_value(each, None, f"{pointer}/items/{n}", ancestors) for n, each in enumerate(kind.members)]
        return {"type": ["array", *null], "items": items, "minItems": len(items), "maxItems": len(items)}
    if kind.form == "mapping":
        item = _value(kind.item, None, f"{pointer}/additionalProperties", ancestors)
        return {"type": ["object", "null"], "additionalProperties": item}
    if kind.form == "list":
        item = _value(kind.item, None, f"{pointer}/anyOf/0/items", ancestors)
        return {"anyOf": [{"type": ["array", *null], "items": item}, {"$ref": f"{pointer}/anyOf/0/items"}]}
    if kind.form == "choice":
        # To an editor that reads YAML 1.1, a bare `off` is false.
        flags = [BOOLEANS[choice] for choice in kind.choices if choice in BOOLEANS]
        return {"enum": list(dict.fromkeys([*kind.choices, *flags, *([None] if kind.optional else [])]))}
    if kind.cls is str:
        return {"type": [*_ANY_SCALAR, *null]}
    if kind.cls is bool:
        spellings = [spell(word) for word in BOOLEANS for spell in (str.lower, str.title, str.upper)]
        return {"type": ["boolean", "string", *null], "pattern": f"^({'|'.join(spellings)})$"}
    if kind.cls is Duration:
        # Zero is the one duration that needs no unit.
        return {"type": ["string", "integer", *null], "pattern": f"^({DURATION_PATTERN})$", "minimum": 0, "maximum": 0}
    pattern = f"{NUMBER.pattern}|{SIZE_PATTERN}" if kind.cls is ByteSize else NUMBER.pattern
    schema: Json = {
        "type": ["number" if kind.cls is float else "integer", "string", *null],
        "pattern": f"^({pattern})$",
    }
    for bounds in kind.bounds:
        limits = {"minimum": bounds.at_least, "exclusiveMinimum": bounds.above, "maximum": bounds.at_most}
        schema |= {word: limit for word, limit in limits.items() if limit is not None}
    return schema


def _registry(kind: Kind, default: Any, pointer: str, ancestors: tuple[type, ...]) -> Json:
    """A file may leave the choice to another layer, so no branch requires it."""
    branches = []
    for index, (name, cls) in enumerate(known_choices(kind).items()):
        branch = _section(Kind("section", cls), default, f"{pointer}/anyOf/{index}", ancestors)
        branches.append(branch | {"properties": {TYPE_KEY: {"const": name}, **branch.get("properties", {})}})
    return {"anyOf": branches} if branches else {"type": ["object", "null"]}


def _decoded(kind: Kind) -> Json:
    if isinstance(kind.cls, enum.EnumType):
        members: Mapping[str, enum.Enum] = kind.cls.__members__
        words = [*members, *(each.value for each in members.values() if isinstance(each.value, str | int | float))]
        flags = [BOOLEANS[word.lower()] for word in words if isinstance(word, str) and word.lower() in BOOLEANS]
        return {"enum": list(dict.fromkeys([*words, *flags, *([None] if kind.optional else [])]))}
    # Only its decoder knows what else a type takes.
    return {"type": [*_ANY_SCALAR, *(["null"] if kind.optional else [])]} if is_one_word(kind.cls) else {}
