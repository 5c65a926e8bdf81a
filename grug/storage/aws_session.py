"""A botocore session that takes its settings and credentials from a mapping instead of from `os.environ`.

botocore has no switch for that. Each of its parts that reads the environment accepts another, so this puts them
together again in botocore's own order.
"""

import functools
import os
import random
import subprocess
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import botocore.session
from botocore import configprovider, credentials, utils
from botocore.config import Config

from grug.storage.proxies import proxies_for

_FILES = {"config_file": ".aws/config", "credentials_file": ".aws/credentials"}
_WEB_IDENTITY = {
    "web_identity_token_file": "AWS_WEB_IDENTITY_TOKEN_FILE",
    "role_arn": "AWS_ROLE_ARN",
    "role_session_name": "AWS_ROLE_SESSION_NAME",
}


class Session(botocore.session.Session):
    def __init__(self, env: Mapping[str, str]) -> None:
        super().__init__()
        self._env = env
        chains = configprovider.ConfigChainFactory(self, environ=env)
        store = self.get_component("config_store")
        for name, (in_file, variables, default, convert) in self.SESSION_VARIABLES.items():
            if name in _FILES and "HOME" in env:
                default = os.path.join(env["HOME"], _FILES[name])
            store.set_config_provider(name, chains.create_config_chain(name, variables, in_file, default, convert))
        self.lazy_register_component("credential_provider", self._credential_resolver)

    def create_client(self, service_name: str, **options: Any) -> Any:
        """Also called by botocore, for the services that hand out credentials."""
        config = Config(retries={"total_max_attempts": 1, "mode": "standard"}, ignore_configured_endpoint_urls=True)
        if options.get("config"):
            config = config.merge(options["config"])
        if not self.get_config_variable("ignore_configured_endpoint_urls"):
            endpoints = configprovider.ConfiguredEndpointProvider(
                self.full_config, self.get_scoped_config(), service_name, self._env
            )
            options["endpoint_url"] = endpoints.provide()
        options["verify"] = self.get_config_variable("ca_bundle") or self._env.get("REQUESTS_CA_BUNDLE") or True
        create = functools.partial(super().create_client, service_name)
        client = create(**options | {"config": config.merge(Config(proxies={}))})
        # Whether a proxy applies depends on the endpoint, which only a client knows.
        if proxies := proxies_for(client.meta.endpoint_url, self._env):
            return create(**options | {"config": config.merge(Config(proxies=proxies))})
        return client

    def _credential_resolver(self) -> Any:
        setting, env = self.get_config_variable, self._env
        profile = setting("profile") or "default"
        from_env, container = credentials.EnvProvider(env), credentials.ContainerProvider(env)
        metadata = {
            "ec2_metadata_service_endpoint": setting("ec2_metadata_service_endpoint"),
            "ec2_metadata_service_endpoint_mode": utils.resolve_imds_endpoint_mode(self),
            "ec2_metadata_v1_disabled": setting("ec2_metadata_v1_disabled"),
        }
        instance = credentials.InstanceMetadataProvider(
            _InstanceRole(
                setting("metadata_service_timeout"), setting("metadata_service_num_attempts"), env=env, config=metadata
            )
        )
        profiles = _ProfileProviders(self, env)
        role = credentials.AssumeRoleProvider(
            load_config=lambda: self.full_config,
            client_creator=self.create_client,
            cache={},
            profile_name=profile,
            credential_sourcer=credentials.CanonicalNameCredentialSourcer([from_env, container, instance]),
            profile_provider_builder=profiles,
        )
        legacy = [credentials.OriginalEC2Provider(env), credentials.BotoProvider(env)]
        return credentials.CredentialResolver(
            [from_env, role, *profiles.providers(profile), *legacy, container, instance]
        )


class _InstanceRole(utils.InstanceMetadataFetcher):
    def _evaluate_expiration(self, credentials: dict[str, Any]) -> None:
        """As botocore's, but without a draw from the global generator of `random`, which the trainer may use.

        While the metadata service cannot renew a role's credentials, AWS honours them past their expiry.
        """
        if expiry := credentials.get("expiry_time"):
            # botocore asks again from 15 minutes before the expiry.
            soonest = datetime.now(UTC) + timedelta(minutes=15 + random.SystemRandom().uniform(2, 10))
            credentials["expiry_time"] = max(utils.parse_timestamp(expiry), soonest).isoformat()


class _ProfileProviders(credentials.ProfileProviderBuilder):
    """The sources of credentials that a profile can name. Two of them depend on the environment."""

    def __init__(self, session: Session, env: Mapping[str, str]) -> None:
        tokens = os.path.join(env.get("HOME") or os.path.expanduser("~"), ".aws/sso/cache")
        super().__init__(session, cache={}, sso_token_cache=utils.JSONFileCache(tokens))
        self._owner = session
        self._env = env

    def providers(self, profile_name: str, disable_env_vars: bool = False) -> list[Any]:
        session = self._owner
        profile = session.full_config["profiles"].get(profile_name, {})
        if not disable_env_vars:
            profile = profile | {key: self._env[name] for key, name in _WEB_IDENTITY.items() if self._env.get(name)}
        config = {"profiles": {profile_name: profile}}
        ours = [
            credentials.AssumeRoleWithWebIdentityProvider(
                lambda: config, session.create_client, profile_name, disable_env_vars=True
            ),
            credentials.ProcessProvider(
                profile_name, lambda: config, functools.partial(subprocess.Popen, env=self._env)
            ),
        ]
        by_method = {provider.METHOD: provider for provider in ours}
        return [by_method.get(provider.METHOD, provider) for provider in super().providers(profile_name, True)]
