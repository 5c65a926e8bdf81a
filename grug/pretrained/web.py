"""A model folder on a web server, read by HTTP ranges."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import IO, TypeVar
from urllib.parse import quote, urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3 import HTTPResponse
from urllib3.exceptions import HTTPError

from grug.errors import ConfigError, StorageError
from grug.pretrained.base import Folder
from grug.storage.base import fill
from grug.storage.proxies import proxies_for
from grug.storage.retry import LONGEST_STALL_SECONDS, STALL_SECONDS, Policy, Watch, is_busy

T = TypeVar("T")

_CONNECTIONS = 32
_BLOCK_BYTES = 1 << 20
_NOT_FOUND, _WHOLE, _PART, _PAST_THE_END = 404, 200, 206, 416


class WebFolder(Folder):
    def __init__(self, url: str, env: Mapping[str, str], policy: Policy, headers: Mapping[str, str] = {}) -> None:
        """`headers` go to this server alone, and not to those that it redirects to."""
        base, mark, query = url.partition("?")
        self._base, self._query = base.rstrip("/"), mark + query
        self.url = self._base + self._query
        self._env, self._policy, self._headers = env, policy, dict(headers)
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(pool_maxsize=_CONNECTIONS))
        # Where each file was last found. The Hub limits how often one may ask it the way.
        self._redirects: dict[str, str] = {}
        self._copies: dict[str, IO[bytes]] = {}
        self._copying = threading.Lock()

    def path(self, name: str) -> str:
        return f"{self._base}/{name}"

    def tokenizer_name(self) -> str:
        return super().tokenizer_name() + self._query

    def read(self, name: str) -> bytes | None:
        return self._get(name, {}, lambda response: response.content)

    def reaches(self, name: str, size: int) -> bool:
        def is_long_enough(response: requests.Response) -> bool:
            # Where the server knows no ranges, its word will do: the file is not fetched for this.
            if response.status_code == _WHOLE:
                return int(response.headers.get("Content-Length", size)) >= size
            return response.status_code == _PART

        return bool(self._get(name, _span(size - 1, 1), is_long_enough))

    def read_into(self, name: str, start: int, buffer: memoryview) -> int | None:
        def consume(response: requests.Response) -> int:
            if response.status_code == _PAST_THE_END:
                return 0
            if response.status_code == _PART:
                return fill(response.raw, buffer)
            # The server knows no ranges. A file's header is worth no more than reading up to it.
            if start <= _BLOCK_BYTES:
                response.raw.read(start)
                return fill(response.raw, buffer)
            self._copy(name, response.raw)
            return from_copy()

        def from_copy() -> int:
            return os.preadv(self._copies[name].fileno(), [buffer], start)

        if name in self._copies:
            return from_copy()
        return self._get(name, _span(start, len(buffer)), consume)

    def _copy(self, name: str, body: HTTPResponse) -> None:
        with self._copying:
            if name not in self._copies:
                file = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as this folder
                shutil.copyfileobj(body, file, _BLOCK_BYTES)
                file.flush()
                self._copies[name] = file

    def _get(self, name: str, headers: dict[str, str], consume: Callable[[requests.Response], T]) -> T | None:
        own = f"{self._base}/{quote(name)}{self._query}"

        def failure(cause: object, fix: str, passing: bool) -> StorageError:
            return StorageError(f"Cannot read {self.path(name)}: {cause}. {fix}", passing)

        def request(watch: Watch) -> T | None:
            url = self._redirects.get(name, own)
            try:
                with self._send(url, headers | (self._headers if url == own else {})) as response:
                    status = response.status_code
                    if status in (_WHOLE, _PART, _PAST_THE_END):
                        if urlsplit(response.url).netloc != urlsplit(own).netloc:
                            self._redirects[name] = response.url
                        return consume(response)
            except requests.exceptions.SSLError as error:
                raise failure(error, "Name the site's certificates in REQUESTS_CA_BUNDLE.", False) from None
            except ValueError as error:
                raise ConfigError(f"{self._base} is not a valid URL: {error}") from None
            except (requests.RequestException, HTTPError) as error:
                self._redirects.pop(name, None)
                watch.moved()  # A long transfer is not taken from the retries.
                # The text of these errors has the URL's query, which may be a signature.
                raise failure(type(error).__name__, "Check the address and the network.", True) from None
            except OSError as error:
                raise failure(error, "Set TMPDIR to a disk with room for the model.", False) from None
            if url != own:
                # A signed address expires.
                self._redirects.pop(name, None)
            elif status == _NOT_FOUND:
                return None
            answer = f"the server answered {status} {response.reason}"
            raise failure(answer, "Check the address, and your access to it.", url != own or is_busy(status))

        return self._policy.run(request)

    def _send(self, url: str, headers: dict[str, str]) -> requests.Response:
        timeout = (STALL_SECONDS, LONGEST_STALL_SECONDS)
        return self._session.get(
            url, headers=headers, stream=True, timeout=timeout, proxies=proxies_for(url, self._env)
        )


def _span(start: int, count: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
