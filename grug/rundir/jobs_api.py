"""Ray's Jobs API without Ray, so that `status` and `logs` can ask it. Starting a job is left to Ray's own client."""

import functools
import hashlib
import http.client
import ipaddress
import json
import os
import socket
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from grug.errors import ConfigError, LaunchError

ACTIVE = ("PENDING", "RUNNING")

_TIMEOUT_SECONDS = 15
_UPLOAD_SECONDS = 120
# Long enough for two lost packets. Only a firewall that drops them all costs this much.
_DIRECT_SECONDS = 4
_PROXY_REFUSALS = (403, 407, 502, 503, 504)


class JobsApi:
    def __init__(self, address: str) -> None:
        self.url = (address if "://" in address else f"http://{address}").rstrip("/")
        try:
            parts = urllib.parse.urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
        except ValueError:
            valid = False
        if not valid:
            raise ConfigError("--address takes the URL of a Ray dashboard, such as http://HEAD:8265, with no password.")
        token = _token()
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    @functools.cached_property
    def proxy(self) -> str | None:
        """The proxy that the environment names for this URL, if the dashboard cannot be reached without it.

        A site's proxy seldom reaches a cluster's private network, and it would see the token and the secrets. But
        from some networks it is the only way out. Loopback means the proxy's own machine, so it is never asked.
        """
        parts, proxies = urllib.parse.urlsplit(self.url), urllib.request.getproxies()
        proxy = proxies.get(parts.scheme) or proxies.get("all")
        host, port = str(parts.hostname), parts.port or (443 if parts.scheme == "https" else 80)
        if not proxy or urllib.request.proxy_bypass(parts.netloc) or _is_loopback(host) or _accepts(host, port):
            return None
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        if not proxy.lower().startswith(("http://", "https://")):
            raise LaunchError(
                f"cannot reach Ray's Jobs API at {self.url} directly, and the proxy {_host_of(proxy)} is no HTTP "
                "proxy. Check that the head is up, or forward its dashboard's port to this machine."
            )
        return proxy

    def ray_version(self) -> str:
        version = (self._get("/api/version") or {}).get("ray_version")
        if not isinstance(version, str):
            raise self._not_ray()
        return version

    def job(self, job_id: str) -> dict[str, Any] | None:
        return self._get(f"/api/jobs/{urllib.parse.quote(job_id)}")

    def log(self, job_id: str) -> str:
        return str((self._get(f"/api/jobs/{urllib.parse.quote(job_id)}/logs") or {}).get("logs", ""))

    def upload(self, archive: Path) -> str:
        """Store a zip file on the cluster, and return its URI for a runtime environment."""
        with archive.open("rb") as file:
            name = f"_ray_pkg_{hashlib.file_digest(file, 'sha256').hexdigest()[:40]}.zip"
            url = f"{self.url}/api/packages/gcs/{name}"
            if self._ask(urllib.request.Request(url)) is None:
                file.seek(0)
                headers = {"Content-Length": str(archive.stat().st_size), "Content-Type": "application/zip"}
                self._ask(urllib.request.Request(url, file, headers, method="PUT"), _UPLOAD_SECONDS)
        return f"gcs://{name}"

    def _get(self, path: str) -> dict[str, Any] | None:
        try:
            data = json.loads(self._ask(urllib.request.Request(self.url + path)) or "null")
        except ValueError:
            raise self._not_ray() from None
        return data if isinstance(data, dict) else None

    def _not_ray(self) -> LaunchError:
        return LaunchError(f"{self.url} is not Ray's Jobs API. Give the dashboard's URL, usually http://HEAD:8265.")

    def _ask(self, request: urllib.request.Request, seconds: float = _TIMEOUT_SECONDS) -> bytes | None:
        """The answer's body, or None if there is no such thing."""
        for name, value in self.headers.items():
            request.add_unredirected_header(name, value)
        proxies = dict.fromkeys(("http", "https"), self.proxy) if self.proxy else {}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
        where = f"{self.url}, directly or through the proxy {_host_of(self.proxy)}" if self.proxy else self.url
        try:
            with opener.open(request, timeout=seconds) as answer:
                return answer.read()
        except urllib.error.HTTPError as error:
            if error.code == 404:
                return None
            if self.proxy and error.code in _PROXY_REFUSALS:
                raise LaunchError(
                    f"cannot reach Ray's Jobs API at {where}: {error}. Check that the head is up, that the proxy "
                    "lets you reach it, and that your token is the cluster's. Or forward its port to this machine."
                ) from None
            if error.code in (401, 403):
                raise LaunchError(
                    f"the Ray cluster at {self.url} {'refuses this' if self.headers else 'needs a'} token. Put the "
                    "cluster's in RAY_AUTH_TOKEN, in a file named by RAY_AUTH_TOKEN_PATH, or in ~/.ray/auth_token."
                ) from None
            raise LaunchError(f"the Ray cluster at {self.url} answers {error}. Check its dashboard's log.") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise LaunchError(
                f"cannot reach Ray's Jobs API at {where}: {getattr(error, 'reason', error)!s:.200}. "
                "Check that the head is up, and that this is its dashboard's address (usually port 8265)."
            ) from None


def _is_loopback(host: str) -> bool:
    if f".{host}".rstrip(".").endswith(".localhost"):
        return True
    try:
        addresses = [ipaddress.ip_address(found[4][0]) for found in socket.getaddrinfo(host, None)]
    except (OSError, ValueError):
        return False
    return any(address.is_loopback or address.is_unspecified for address in addresses)


def _accepts(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=_DIRECT_SECONDS).close()
    except (OSError, ValueError):
        return False
    return True


def _host_of(proxy: str) -> str:
    """Without the user and the password."""
    return proxy.partition("://")[2].rpartition("@")[2].rstrip("/")


def _token() -> str:
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    try:
        return Path(named or "~/.ray/auth_token").expanduser().read_text().strip()
    except (OSError, ValueError) as error:
        if named:
            raise ConfigError(
                f"RAY_AUTH_TOKEN_PATH={named} cannot be read: {error}. Correct it, or unset it."
            ) from None
        return ""
