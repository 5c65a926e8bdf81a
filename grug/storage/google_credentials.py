"""Google's Application Default Credentials, found through a given environment and fetched with a single try.

`google.auth.default` reads only `os.environ`. It also retries with draws from the global generator of `random`, which
the trainer may use.
"""

import os
from collections.abc import Mapping
from typing import Any

import google.auth
from google.auth import compute_engine, exceptions
from google.auth.credentials import AnonymousCredentials
from google.auth.transport.requests import Request

from grug.storage.retry import LONGEST_STALL_SECONDS, STALL_SECONDS, is_busy

# Google's client would copy credentials that have no scope, and then renew the copy itself.
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_METADATA_SECONDS = 3.0


class LookUpError(Exception):
    """A source of credentials did not answer. google-auth lets this pass, and would retry an error of its own."""


class Login:
    """Looks in Google's order. Without any credentials it is anonymous, as a public bucket or an emulator allows."""

    def __init__(self, env: Mapping[str, str], emulated: bool) -> None:
        self._request = _SingleTry()
        self.credentials: Any = AnonymousCredentials()
        # Why the metadata server gave no credentials, if it was asked.
        self.failure = ""
        gcloud = env.get("CLOUDSDK_CONFIG") or f"{env.get('HOME') or os.path.expanduser('~')}/.config/gcloud"
        own = os.path.join(gcloud, "application_default_credentials.json")
        if file := env.get("GOOGLE_APPLICATION_CREDENTIALS") or (os.path.isfile(own) and own):
            project = env.get("GOOGLE_CLOUD_QUOTA_PROJECT")
            options = {"scopes": _SCOPES, "quota_project_id": project, "request": self._request}
            self.credentials = google.auth.load_credentials_from_file(file, **options)[0]
        elif env.get("NO_GCE_CHECK") != "true" and (not emulated or "GCE_METADATA_HOST" in env):
            # Without a universe, the client would ask the metadata server for it, through any proxy.
            universe = env.get("GOOGLE_CLOUD_UNIVERSE_DOMAIN") or "googleapis.com"
            of_node = compute_engine.Credentials(scopes=_SCOPES, universe_domain=universe)
            try:
                of_node.refresh(self._request)
                self.credentials = of_node
            except (LookUpError, exceptions.RefreshError) as error:
                self.failure = str(error)

    def refresh(self) -> None:
        if not self.credentials.valid:
            self.credentials.refresh(self._request)


class _SingleTry(Request):
    def __call__(
        self, url: str, method: str = "GET", body: Any = None, headers: Any = None, timeout: Any = None, **options: Any
    ) -> Any:
        options["timeout"] = (STALL_SECONDS, LONGEST_STALL_SECONDS)
        if "Metadata-Flavor" in {name.title() for name in headers or ()}:
            # The metadata server is the node's own, which no proxy can reach.
            options |= {"timeout": _METADATA_SECONDS, "proxies": dict.fromkeys(("http", "https", "all"), "")}
        try:
            response = super().__call__(url, method, body, headers, **options)
        except exceptions.TransportError as error:
            raise LookUpError(f"no credentials came from {url}: {error}") from None
        if is_busy(response.status):
            raise LookUpError(f"no credentials came from {url}: HTTP {response.status}")
        return response
