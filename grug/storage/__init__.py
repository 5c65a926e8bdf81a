"""The storage behind a run directory: a local disk, S3 or GCS.

`Store` is the one interface, and `open_store` picks its implementation from a URL. It offers only what all three can
do safely: whole files, atomic replacement and exclusive create, with no append or rename. The packages for S3 and GCS
are optional, so their modules are imported only when a URL needs them.
"""

import os
import re
from collections.abc import Mapping
from urllib.parse import unquote

from grug.errors import ConfigError
from grug.storage.base import Store
from grug.storage.local import LocalStore

__all__ = ["Store", "open_store"]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)


def open_store(url: str, env: Mapping[str, str] | None = None) -> Store:
    """Return the store at a path or URL. Nothing is created or contacted.

    `env` stands in for `os.environ` as the source of credentials and endpoints, and of S3's proxies.
    """
    if not url or "\0" in url:
        raise ConfigError(f"{url!r} is not a directory. Give a local path, s3://BUCKET/PATH or gs://BUCKET/PATH.")
    match = _URL.fullmatch(url)
    if match is None:
        return LocalStore(os.path.abspath(os.path.expanduser(url)))
    scheme, rest = match[1].lower(), match[2]
    if scheme == "file":
        path = rest.removeprefix("localhost")
        if not path.startswith("/"):
            raise ConfigError(f"{url} is not an absolute path. Write file:///PATH, or a plain path.")
        return LocalStore(os.path.abspath(unquote(path)))
    if scheme not in ("s3", "gs"):
        raise ConfigError(f"{url}: grug cannot store a run on {scheme}://. Use a local path, s3:// or gs://.")
    bucket, _, prefix = rest.partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket):
        raise ConfigError(f"{url} does not name a bucket. Write {scheme}://BUCKET/PATH.")
    prefix = "/".join(part for part in prefix.split("/") if part)
    env = dict(os.environ if env is None else env)
    try:
        if scheme == "s3":
            from grug.storage.s3 import S3Store

            return S3Store(bucket, prefix, env)
        from grug.storage.gcs import GcsStore

        return GcsStore(bucket, prefix, env)
    except ImportError as error:
        extra = "s3" if scheme == "s3" else "gcs"
        raise ConfigError(
            f"{url} needs the package {error.name}, which is missing. Run: pip install 'grug-launch[{extra}]'"
        ) from None
