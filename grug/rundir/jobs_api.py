"""The reading side of Ray's Jobs API, without Ray, so that `status` and `logs` can ask it."""

import http.client
import json
import os
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from grug.errors import ConfigError, LaunchError

ACTIVE = ("PENDING", "RUNNING")

_TIMEOUT_SECONDS = 15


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

    def require_reachable(self) -> None:
        if "ray_version" not in (self._get("/api/version") or {}):
            raise LaunchError(f"{self.url} is not Ray's Jobs API. Give the dashboard's URL, usually http://HEAD:8265.")

    def job(self, job_id: str) -> dict[str, Any] | None:
        return self._get(f"/api/jobs/{urllib.parse.quote(job_id)}")

    def log(self, job_id: str) -> str:
        return str((self._get(f"/api/jobs/{urllib.parse.quote(job_id)}/logs") or {}).get("logs", ""))

    def _get(self, path: str) -> dict[str, Any] | None:
        request = urllib.request.Request(self.url + path)
        for name, value in self.headers.items():
            request.add_unredirected_header(name, value)
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as answer:
                data = json.load(answer)
                return data if isinstance(data, dict) else None
        except urllib.error.HTTPError as error:
            if error.code == 404:
                return None
            if error.code in (401, 403):
                raise LaunchError(
                    f"the Ray cluster at {self.url} {'refuses this' if self.headers else 'needs a'} token. Put the "
                    "cluster's in RAY_AUTH_TOKEN, in a file named by RAY_AUTH_TOKEN_PATH, or in ~/.ray/auth_token."
                ) from None
            raise LaunchError(f"the Ray cluster at {self.url} answers {error}. Check its dashboard's log.") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise LaunchError(
                f"cannot reach Ray's Jobs API at {self.url}: {getattr(error, 'reason', error)!s:.200}. "
                "Check that the head is up, and that this is its dashboard's address (usually port 8265)."
            ) from None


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
