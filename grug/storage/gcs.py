"""A store on Google Cloud Storage, through the public interface of google-cloud-storage.

The client lists, deletes and opens uploads. An object's bytes go by a plain PUT to the upload's address, and come by a
plain GET. The client's own transfers copy what they send, do not show whether it moves, and draw from the global
generator of `random`, which the trainer may use. So do its batches, but no worker deletes.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import requests
from google.api_core import exceptions
from google.auth.exceptions import GoogleAuthError, InvalidOperation, TransportError
from google.auth.transport.requests import AuthorizedSession
from google.cloud import storage
from requests.adapters import HTTPAdapter
from urllib3.exceptions import HTTPError

from grug.storage.google_credentials import Login, LookUpError
from grug.storage.objects import Bucket, Fault, ObjectStore, Page
from grug.storage.retry import BLOCK_BYTES, LONGEST_STALL_SECONDS, PATIENCE_SECONDS, STALL_SECONDS, is_busy
from grug.storage.streams import Response, Upload

_TIMEOUT = (STALL_SECONDS, LONGEST_STALL_SECONDS)
_ONCE: dict[str, Any] = {"retry": None, "timeout": _TIMEOUT}
_CHECK_CREDENTIALS = "Check GOOGLE_APPLICATION_CREDENTIALS or the node's service account, and the bucket's policy."
_CHECK_NETWORK = "Check the network, the service and STORAGE_EMULATOR_HOST, then try again."


class GcsStore(ObjectStore):
    def __init__(self, bucket: str, prefix: str, env: Mapping[str, str]) -> None:
        super().__init__(_GcsBucket(bucket, env), prefix, PATIENCE_SECONDS)


class _Client(storage.Client):
    def __init__(self, login: Login, endpoint: str | None) -> None:
        super().__init__(project=None, credentials=login.credentials, client_options={"api_endpoint": endpoint})
        self.login = login
        self.transfers = AuthorizedSession(login.credentials, refresh_status_codes=())
        for scheme in ("http://", "https://"):
            self.transfers.mount(scheme, HTTPAdapter(pool_maxsize=64))

    def get_bucket(self, *arguments: Any, **options: Any) -> Any:
        """The client calls this to label its traces, in a thread and with retries of its own. A refusal ends that."""
        raise exceptions.Forbidden("grug does not read a bucket's settings")


class _Batch(storage.Batch):
    """Keeps the answer to each request, which `with` would drop."""

    def finish(self, raise_exception: bool = True) -> Any:
        self.answers = super().finish(raise_exception=False)


class _Body:
    """`requests` sends an iterable in the blocks that it yields, and a file in much smaller ones."""

    def __init__(self, upload: Upload) -> None:
        self._upload = upload

    def __len__(self) -> int:
        return self._upload.size

    def __iter__(self) -> Iterator[bytes]:
        return iter(lambda: self._upload.read(2 * BLOCK_BYTES), b"")


class _GcsBucket(Bucket):
    batch = 100

    def __init__(self, name: str, env: Mapping[str, str]) -> None:
        self.url = f"gs://{name}"
        self._name = name
        self._env = env
        self._no_login = ""

    def connect(self) -> _Client:
        emulator = self._env.get("STORAGE_EMULATOR_HOST", "").removesuffix("/")
        if emulator and "://" not in emulator:
            emulator = f"http://{emulator}"
        login = Login(self._env, emulated=emulator.startswith("http://"))
        self._no_login = login.failure
        return _Client(login, emulator or None)

    def refresh(self, client: _Client) -> None:
        client.login.refresh()

    def get(self, client: _Client, name: str, span: tuple[int, int] | None) -> Response | None:
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={span[0]}-{span[1]}"} if span else {})
        url = f"{client.api_endpoint}/download/storage/v1{client.bucket(self._name).blob(name).path}?alt=media"
        answer = client.transfers.get(url, headers=headers, stream=True, timeout=_TIMEOUT)
        if answer.status_code == 404:
            if "No such object" not in answer.text:
                # The bucket may be what is missing. Then this fails.
                self.page(client, name, shallow=False, after="", token=None, limit=1)
            return None
        if answer.status_code == 416:
            answer.close()
            return Response.of(b"")
        if answer.status_code >= 300:
            raise exceptions.from_http_response(answer)
        if "Content-Length" not in answer.headers:
            return Response.of(answer.content)
        return Response(int(answer.headers["Content-Length"]), answer.raw.read, answer.close)

    def put(self, client: _Client, name: str, body: Upload, metadata: Any = None, **conditions: Any) -> None:
        blob = client.bucket(self._name).blob(name)
        if metadata:
            blob.metadata = metadata
        url = blob.create_resumable_upload_session(size=body.size, checksum=None, **conditions, **_ONCE)
        answer = client.transfers.put(url, _Body(body) if body.size else b"", timeout=_TIMEOUT)
        if answer.status_code in (308, 404, 410):
            raise ConnectionError(f"the service dropped the upload (HTTP {answer.status_code})")
        if answer.status_code >= 300:
            raise exceptions.from_http_response(answer)

    def put_new(self, client: _Client, name: str, body: Upload, creator: str) -> bool:
        try:
            self.put(client, name, body, {"creator": creator}, if_generation_match=0)
        except exceptions.PreconditionFailed:
            return False
        return True

    def creator(self, client: _Client, name: str) -> str | None:
        blob = client.bucket(self._name).get_blob(name, **_ONCE)
        return blob and (blob.metadata or {}).get("creator")

    def page(self, client: _Client, prefix: str, *, shallow: bool, after: str, token: str | None, limit: int) -> Page:
        listing = client.list_blobs(
            self._name,
            prefix=prefix,
            delimiter="/" if shallow else None,
            start_offset=after or None,
            page_token=token,
            page_size=limit,
            fields="items(name),prefixes,nextPageToken",
            **_ONCE,
        )
        page = next(listing.pages)
        return Page([*(blob.name for blob in page), *page.prefixes], listing.next_page_token)

    def remove(self, client: _Client, names: list[str]) -> None:
        bucket = client.bucket(self._name)
        try:
            with _Batch(client) as batch:
                for name in names:
                    bucket.delete_blob(name, **_ONCE)
        except ValueError as error:
            raise ConnectionError(f"the answer to a batch is incomplete: {error}") from None
        answers = zip(names, batch.answers, strict=True)
        if failed := {name: answer for name, answer in answers if not answer.ok and answer.status_code != 404}:
            names[:] = failed
            raise exceptions.from_http_response(min(failed.values(), key=lambda answer: is_busy(answer.status_code)))

    def explain(self, error: Exception) -> Fault | None:
        status = int(error.code or 0) if isinstance(error, exceptions.GoogleAPICallError) else 0
        cause = f"HTTP {status}: {_reason(error)}" if status else getattr(error, "strerror", None) or str(error)
        # Whoever has an upload's address can write to it.
        cause = re.sub(r"upload_id=[\w-]+", "upload_id=<secret>", cause)
        # After a 401 the client tries to renew its credentials, which is invalid if it has none.
        if isinstance(error, InvalidOperation) or (self._no_login and status in (401, 403)):
            cause = f"no credentials were found ({self._no_login or 'NO_GCE_CHECK or STORAGE_EMULATOR_HOST is set'})"
            return Fault(cause, _CHECK_CREDENTIALS, passing=bool(self._no_login), stale=True)
        # 401 is the answer to a token that has expired.
        if isinstance(error, LookUpError) or status == 401:
            return Fault(cause, _CHECK_CREDENTIALS, passing=True, stale=True)
        if isinstance(error, GoogleAuthError):
            passing = error.retryable or any(isinstance(each, TransportError) for each in (error, error.__cause__))
            return Fault(str(error.args[0] if error.args else error), _CHECK_CREDENTIALS, passing, stale=True)
        if is_busy(status):
            return Fault(cause, _CHECK_NETWORK, passing=True)
        if status or isinstance(error, ValueError):
            fixes = {403: _CHECK_CREDENTIALS, 404: "Create the bucket, or correct its name."}
            return Fault(cause, fixes.get(status, "Check the bucket's name, and STORAGE_EMULATOR_HOST."), passing=False)
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            return Fault(cause, "Name the site's certificates in REQUESTS_CA_BUNDLE.", passing=False)
        return Fault(cause, _CHECK_NETWORK, passing=True) if isinstance(error, OSError | HTTPError) else None


def _reason(error: Any) -> str:
    """The service explains itself in JSON, but not for downloads, and neither does a proxy."""
    answer: requests.Response = error.response
    try:
        return answer.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        return " ".join(answer.text.split())[:300] or answer.reason
