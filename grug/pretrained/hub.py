"""A model on the Hugging Face Hub, at one commit.

Small files come through `huggingface_hub` and its cache. Weights come from that cache if they are in it, and otherwise
by ranges, so that no process downloads more than its own part.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grug.errors import ConfigError, StorageError
from grug.pretrained.base import CONFIG, Folder
from grug.pretrained.stores import StoreFolder
from grug.pretrained.web import WebFolder
from grug.storage.local import LocalStore
from grug.storage.retry import Policy, Watch, is_busy


class HubFolder(Folder):
    def __init__(self, name: str, env: Mapping[str, str], policy: Policy, first: str = CONFIG) -> None:
        """`name` is [hf://]OWNER/NAME[@REVISION]. The file `first` is fetched at once, which fixes the commit."""
        try:
            import huggingface_hub.constants
            import huggingface_hub.errors
            import huggingface_hub.utils
        except ImportError:
            raise ConfigError(
                f"{name} is no path here, and the Hugging Face Hub needs a package that is missing. "
                "Check the path, or run: pip install 'grug-launch[huggingface]'"
            ) from None
        self._hub, self._name, self._policy = huggingface_hub, name, policy
        self._repository, _, revision = name.removeprefix("hf://").partition("@")
        self._revision = revision or None
        # The library reads its variables when it is imported, and a config may give others.
        self._token, self._endpoint, self._cache = (env.get(f"HF_{key}") for key in ("TOKEN", "ENDPOINT", "HUB_CACHE"))
        if (found := self._download(first)) is None:
            raise ConfigError(f"{name} on the Hugging Face Hub has no {first}. Name a model that has one.")
        self._revision = found.parent.name
        self._cached = StoreFolder(LocalStore(str(found.parent)))
        self.url = f"hf://{self._repository}@{self._revision}"
        address = huggingface_hub.hf_hub_url(self._repository, first, revision=self._revision, endpoint=self._endpoint)
        headers = huggingface_hub.utils.build_hf_headers(token=self._token)
        self._web = WebFolder(address.removesuffix(first), env, policy, headers)

    def tokenizer_name(self) -> str:
        # Without the commit, so that the same command names the same tokenizer after the repository has moved on.
        return self._name

    def read(self, name: str) -> bytes | None:
        found = self._download(name)
        return None if found is None else found.read_bytes()

    def read_into(self, name: str, start: int, buffer: memoryview) -> int | None:
        return self._holder(name).read_into(name, start, buffer)

    def reaches(self, name: str, size: int) -> bool:
        return self._holder(name).reaches(name, size)

    def _holder(self, name: str) -> Folder:
        is_cached = os.path.exists(self._cached.path(name))
        return self._cached if is_cached or self._hub.constants.HF_HUB_OFFLINE else self._web

    def _download(self, name: str) -> Path | None:
        errors = self._hub.errors
        options: dict[str, Any] = {"token": self._token, "endpoint": self._endpoint, "cache_dir": self._cache}

        def request(watch: Watch) -> Path | None:
            try:
                return Path(self._hub.hf_hub_download(self._repository, name, revision=self._revision, **options))
            except errors.RemoteEntryNotFoundError:
                return None
            except Exception as error:  # The library passes on the errors of its HTTP client and of the disk.
                if isinstance(error, errors.LocalEntryNotFoundError) and self._is_offline_at_a_commit():
                    return None
                raise self._explained(error) from None

        return self._policy.run(request)

    def _is_offline_at_a_commit(self) -> bool:
        """Then the cache is all that there is of the model."""
        return self._hub.constants.HF_HUB_OFFLINE and bool(re.fullmatch("[0-9a-f]{40}", self._revision or ""))

    def _explained(self, error: Exception) -> Exception:
        errors, name = self._hub.errors, self._name
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
        status = getattr(getattr(cause, "response", None), "status_code", 0)
        token = "set HF_TOKEN, and give it to the workers with env_from_shell=[HF_TOKEN]"
        if isinstance(cause, errors.GatedRepoError):
            return ConfigError(f"{name} is gated on the Hugging Face Hub. Accept its terms there, then {token}.")
        if isinstance(cause, errors.RevisionNotFoundError):
            return ConfigError(f"{name}: the Hugging Face Hub has no such revision. Give a branch, a tag or a commit.")
        if isinstance(cause, errors.HFValidationError) or status in (401, 403, 404):
            return ConfigError(
                f"{name} is neither a path here nor a model that the Hugging Face Hub shows you. "
                f"Check the spelling. For a private model, {token}."
            )
        text = " ".join(str(cause).split()).rstrip(".")
        return StorageError(
            f"{name} is no path here, and cannot be fetched from the Hugging Face Hub: {text}. "
            "Check the spelling, the network and HF_ENDPOINT.",
            passing=is_busy(status) or not (status or isinstance(cause, OSError)),
        )
