"""`Resolved`: a config with every layer applied and the origin of each value, as a run directory stores it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from grug.config.env.layers import EnvSetting
from grug.config.hardware import mesh_sizes
from grug.config.parsing.decoding import Refused, from_plain
from grug.config.parsing.encoding import Spelling, plain
from grug.config.parsing.kinds import Kind
from grug.config.schema import LaunchConfig
from grug.config.serialization import is_users_own_alerts, split_settings
from grug.config.tree import merge
from grug.errors import ConfigError


@dataclass(frozen=True)
class Resolved:
    """The result of `grug.load`: a checked config, where each value came from, and the workers' variables."""

    config: LaunchConfig
    origins: Mapping[str, str]
    """For each dotted key: `default`, `hero.yaml:14`, `config object`, `shell` or `command line`."""
    environment: tuple[EnvSetting, ...] = field(default=(), repr=False)
    """The variables from every layer but the profile and the node, weakest first."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    warnings: tuple[str, ...] = ()
    schema: tuple[str, str] = (LaunchConfig.__module__, LaunchConfig.__qualname__)
    """The module and the qualified name of the class that the config was written for."""
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Stored settings that the class of `config` lacks: a user's own sections, or a later release's."""
    alert_urls: Mapping[str, str] = field(default_factory=dict, repr=False, kw_only=True)
    """The shell's values of `alerts.url_from`. Unlike `secrets` they are for the launcher alone."""
    spellings: tuple[Spelling, ...] = field(default=(), repr=False, compare=False, kw_only=True)
    """What each value of a type with a decoder was written as."""
    choice_modules: tuple[str, ...] = field(default=(), repr=False, kw_only=True)
    """The modules that register the config's choices, which a worker has to import."""

    @property
    def mesh(self) -> dict[str, int]:
        return mesh_sizes(self.config.mesh, self.config.cluster.devices)

    def plain_config(self) -> dict[str, Any]:
        """The config as JSON data, which is valid again as a config file."""
        ours, extra = plain(self.config, spellings=self.spellings), plain(self.extra)
        if is_users_own_alerts(extra.get("alerts")):
            del ours["alerts"]
        return merge(ours, extra)

    def to_json(self) -> dict[str, Any]:
        """Everything but the values of secret variables. A URL keeps its password, since the workers need it."""
        return {
            "config": self.plain_config(),
            "origins": dict(self.origins),
            "environment": [setting.to_json() for setting in self.environment],
            "warnings": list(self.warnings),
            "schema": {"module": self.schema[0], "qualname": self.schema[1]},
            "choice_modules": list(self.choice_modules),
        }

    @classmethod
    def from_json(
        cls,
        data: Mapping[str, Any],
        *,
        secrets: Mapping[str, str] = MappingProxyType({}),
        schema: type[LaunchConfig] | None = None,
        alert_urls: Mapping[str, str] = MappingProxyType({}),
    ) -> "Resolved":
        """Reads what `to_json` wrote, without checks or importing the user's class. Missing settings take defaults."""
        root, spellings = Kind("section", schema or LaunchConfig), list[Spelling]()
        try:
            known, extra = split_settings(data["config"], root)
            return cls(
                config=from_plain(known, root, spellings),
                origins=dict(data["origins"]),
                environment=tuple(map(EnvSetting.from_json, data["environment"])),
                secrets=dict(secrets),
                warnings=tuple(data["warnings"]),
                schema=(data["schema"]["module"], data["schema"]["qualname"]),
                extra=extra,
                alert_urls=dict(alert_urls),
                spellings=tuple(spellings),
                choice_modules=tuple(data.get("choice_modules", ())),
            )
        except Refused as error:
            raise ConfigError(f"The stored config cannot be read as {root.cls.__qualname__}: {error}") from None
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ConfigError(
                f"The stored config cannot be read as {root.cls.__qualname__}: {error!r}. "
                "It is damaged, or was written for another class."
            ) from None
