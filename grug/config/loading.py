"""Applies every layer to make a resolved config, or reports all that is wrong with it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from grug.config.checks import config_problems, config_warnings
from grug.config.env import settings as env_settings
from grug.config.env.layers import EnvSetting, Layer
from grug.config.env.secrets import looks_secret
from grug.config.groups import settings as group_settings
from grug.config.groups.checks import group_problems, group_warnings
from grug.config.implied import with_implied
from grug.config.parsing.completion import complete
from grug.config.parsing.decoding import Refused, from_plain
from grug.config.parsing.document import Node
from grug.config.parsing.encoding import Spelling, plain, storable_defaults
from grug.config.parsing.kinds import ANY, Kind, defaults_of, unsupported_text
from grug.config.parsing.objects import choice_modules, from_python, from_stored
from grug.config.parsing.overrides import split_overrides
from grug.config.parsing.reader import Reader
from grug.config.parsing.sources import read_documents
from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig, alerts_of
from grug.config.sections.workers import WorkerGroupConfig
from grug.config.tree import COMMAND_LINE, CONFIG_OBJECT, DEFAULT, Tree, leaves, merge, values
from grug.errors import ConfigError

Source = str | os.PathLike[str] | LaunchConfig | Resolved


def load(
    source: Source,
    overrides: Sequence[str] = (),
    *,
    schema: type[LaunchConfig] | None = None,
    command: Sequence[str] | None = None,
    shell: Mapping[str, str] | None = None,
) -> Resolved:
    """Resolves a preset's name, a path, a URL or a config object, under the shell and the overrides.

    A `Resolved` keeps the layers that it has, and takes only its missing secrets from the present shell.
    """
    return load_layers([source], overrides, schema=schema, command=command, shell=shell)


def load_layers(
    sources: Sequence[Source],
    overrides: Sequence[str] = (),
    *,
    schema: type[LaunchConfig] | None = None,
    command: Sequence[str] | None = None,
    shell: Mapping[str, str] | None = None,
) -> Resolved:
    """As `load`, for files and objects that go over one another. The first is the weakest, and gives the class."""
    source = sources[0]
    schema = _schema_for(source, schema)
    shell = os.environ if shell is None else shell
    if isinstance(source, Resolved) and type(source.config) is not schema:
        source = Resolved.from_json(
            source.to_json(), secrets=source.secrets, schema=schema, alert_urls=source.alert_urls
        )
    stored = source if isinstance(source, Resolved) else None
    reader = Reader(schema, complete)
    problems = reader.problems

    layers: list[Tree] = []
    if stored:
        tree, settings = _stored_layers(stored, reader)
    else:
        tree, settings, layers = _config_layers(sources, reader)
    typed: Tree = {}
    overridden: list[EnvSetting] = []
    for_groups: list[EnvSetting] = []
    for layer in _command_line_layers(overrides, command, reader):
        tree, typed = merge(tree, layer), merge(typed, layer)
        overridden += env_settings.settings_of(layer, Layer.COMMAND_LINE, problems)
        settings = group_settings.still_in_force(settings, layer, reader.level)
        for_groups = group_settings.still_in_force(for_groups, layer, reader.level)
        for_groups += _group_settings(layer, Layer.COMMAND_LINE, reader)
    # All overrides are one layer, whatever their order.
    overridden += for_groups
    tree = reader.complete(tree, reader.root, (), "config")

    from_shell = tree["env_from_shell"]
    if stored:
        names = [*from_shell.value, *filter(looks_secret, stored.config.env_from_shell)]
        from_shell = replace(from_shell, value=list(dict.fromkeys(names)))
    missing = set(from_shell.value) - {setting.name for setting in settings if stored and setting.group is None}
    captured = env_settings.shell_settings(shell, missing, only_named=stored is not None)
    problems += env_settings.value_problems(captured) + env_settings.value_problems(overridden)
    jemalloc = tree["allocator"]["kind"].value == "jemalloc"
    settings = [*settings, *captured, *overridden]
    merged_env = env_settings.merge_env(settings, from_shell, jemalloc=jemalloc, problems=problems)
    tree = merge(tree | {"env": {}}, merged_env.tree)
    if _has_groups(reader):
        tree["workers"] = group_settings.as_resolved(tree["workers"], settings)
    tree = with_implied(tree, [*layers, typed], merged_env.secrets, reader)

    config, spellings = _decode(tree, reader)
    urls = {**shell, **(stored.alert_urls if stored else {})}
    resolved = Resolved(
        config=config,
        origins={**_extra_origins(stored), **{key: leaf.origin for key, leaf in leaves(tree)}},
        environment=merged_env.settings,
        secrets=merged_env.secrets,
        schema=stored.schema if stored else (schema.__module__, schema.__qualname__),
        extra=stored.extra if stored else {},
        alert_urls={name: url for name in alerts_of(config).url_from if (url := urls.get(name, "").strip())},
        spellings=spellings,
        choice_modules=tuple(sorted({*choice_modules(config), *(stored.choice_modules if stored else ())})),
    )
    problems += config_problems(resolved, reader.invalid_sections)
    if "workers" not in reader.invalid_sections:
        problems += group_problems(resolved, has_cluster=not problems)
    for_workers = {setting.name for setting in resolved.environment if setting.value is not None}
    problems += [f"{resolved.origins[key]}: {message}" for key, message in alerts_of(config).problems(for_workers)]
    if problems:
        raise ConfigError(*dict.fromkeys(problems))
    warnings = (*dict.fromkeys(reader.warnings), *config_warnings(resolved), *group_warnings(resolved))
    return replace(resolved, warnings=warnings)


def _schema_for(source: Any, schema: Any) -> type[LaunchConfig]:
    if not isinstance(source, str | os.PathLike | LaunchConfig | Resolved):
        raise ConfigError(f"A config is a preset's name, a path, a URL or a LaunchConfig, not {type(source).__name__}.")
    config = source.config if isinstance(source, Resolved) else source
    schema = schema or (type(config) if isinstance(config, LaunchConfig) else LaunchConfig)
    if not (isinstance(schema, type) and issubclass(schema, LaunchConfig)):
        raise ConfigError(f"schema must be a subclass of LaunchConfig, not {schema!r}.")
    if vars(schema).get("__annotations__") and "__dataclass_fields__" not in vars(schema):
        raise ConfigError(f"{schema.__qualname__} adds fields, so it needs @dataclass(frozen=True).")
    # In a section, which may be someone else's class, such a field is only refused once it is set.
    for key, kind in Kind("section", schema).fields.items():
        if kind.form == "unsupported":
            raise ConfigError(f"{schema.__qualname__}.{key}: {unsupported_text(kind)}.")
    return schema


def _config_layers(sources: Sequence[Any], reader: Reader) -> tuple[Tree, list[EnvSetting], list[Tree]]:
    """The defaults with the files and objects merged over them, the variables that those set, and each by itself."""
    tree = reader.layer(from_python(storable_defaults(reader.root), reader.root, DEFAULT))
    if reader.problems:
        raise ConfigError(*reader.problems)
    settings = env_settings.settings_of(tree, Layer.DEFAULT, reader.problems)
    settings += _group_settings(tree, Layer.DEFAULT, reader)
    reader.problems += env_settings.value_problems(settings)
    documents = []
    for source in sources:
        if isinstance(source, LaunchConfig):
            documents.append(from_python(source, reader.root, CONFIG_OBJECT, defaults_of(type(source))))
        else:
            documents += read_documents(os.fspath(source), reader.problems)
    layers = [tree]
    for document in documents:
        reader.level += 1
        layers.append(layer := reader.layer(document))
        tree = merge(tree, layer)
        # Reorder the axes that this document lists to match it. The other axes keep their positions.
        listed = layer.get("mesh", {})
        order = iter(listed)
        axes = [next(order) if axis in listed else axis for axis in tree["mesh"]]
        tree["mesh"] = {axis: tree["mesh"][axis] for axis in axes}
        given = env_settings.settings_of(layer, Layer.CONFIG, reader.problems)
        given += _group_settings(layer, Layer.CONFIG, reader)
        reader.problems += env_settings.value_problems(given)
        settings = group_settings.still_in_force(settings, layer, reader.level) + given
    return tree, settings, layers


def _has_groups(reader: Reader) -> bool:
    """A user's class may have a `workers` of its own."""
    return reader.root.fields["workers"].item.cls is WorkerGroupConfig


def _group_settings(tree: Tree, layer: Layer, reader: Reader) -> list[EnvSetting]:
    groups = tree.get("workers", {}) if _has_groups(reader) else {}
    return group_settings.settings_of(groups, layer, reader.level, reader.problems)


def _stored_layers(stored: Resolved, reader: Reader) -> tuple[Tree, list[EnvSetting]]:
    """A config that was resolved before, as layers again, so that new overrides can go over it."""
    settings = [
        replace(setting, value=stored.secrets[setting.name])
        if setting.value and looks_secret(setting.name)
        else setting
        for setting in stored.environment
        # Drop a secret whose value was not stored, so that it is read from the shell again. Keep its removal.
        if not looks_secret(setting.name)
        or setting.name in stored.secrets
        or (setting.value is None and setting.name in stored.config.env)
    ]
    reader.level = max((setting.level for setting in settings), default=0)
    return reader.layer(from_stored(plain(stored.config, spellings=stored.spellings), stored.origins)), settings


def _extra_origins(stored: Resolved | None) -> dict[str, str]:
    """The origins of the stored settings that this config class has no field for."""
    if stored is None or not stored.extra:
        return {}
    return {key: origin for key, origin in stored.origins.items() if key.partition(".")[0] in stored.extra}


def _command_line_layers(overrides: Sequence[str], command: Sequence[str] | None, reader: Reader) -> list[Tree]:
    if isinstance(overrides, str | Mapping) or not all(isinstance(word, str) for word in overrides):
        raise ConfigError('overrides is a list of text, such as ["run.steps=60"].')
    reader.level += 1
    layers = [
        reader.layer(Node(text, COMMAND_LINE, unquoted=True, from_command_line=True), key.split("."))
        for key, text in split_overrides(overrides, reader.problems)
    ]
    if command is not None:
        if any("command" in layer.get("run", {}) for layer in layers):
            reader.problems.append("command line: both run.command and `-- COMMAND` are given. Keep one.")
        layers.append(reader.layer(from_python(command, ANY, COMMAND_LINE), ("run", "command")))
    return layers


def _decode(tree: Tree, reader: Reader) -> tuple[LaunchConfig, tuple[Spelling, ...]]:
    """Builds the dataclasses from the data that is stored, so that the launcher has just what its workers will."""
    spellings: list[Spelling] = []
    try:
        return from_plain(plain(values(tree)), reader.root, spellings), tuple(spellings)
    except Refused as error:
        if isinstance(error.__cause__, ConfigError):
            raise ConfigError(*reader.problems, *error.__cause__.problems) from None
        if isinstance(error.__cause__, TypeError) and reader.problems:
            # It lacks a value that has been refused.
            raise ConfigError(*reader.problems) from None
        key = "".join(f"{name}." for name in error.path)
        near = [leaf for name, leaf in leaves(tree) if f"{name}.".startswith(key) or key.startswith(f"{name}.")]
        places = [place for place in dict.fromkeys(leaf.origin for leaf in near if key) if place != DEFAULT]
        raise ConfigError(*reader.problems, f"{', '.join(places[:4])}: {error}" if places else str(error)) from None
