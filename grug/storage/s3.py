"""A store on S3, configured by the standard AWS_* variables and files.

It uses botocore directly: s3fs reports a missing bucket as a missing file and stacks its own retries
on botocore's, so neither absence nor the time to fail would be certain.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from botocore import exceptions, parsers
from botocore.config import Config
from urllib3.exceptions import HTTPError

from grug.storage.aws_session import Session
from grug.storage.objects import Bucket, Fault, ObjectStore, Page
from grug.storage.retry import LONGEST_STALL_SECONDS, PATIENCE_SECONDS, STALL_SECONDS, is_busy
from grug.storage.streams import Response, Upload

_SMALL_BODY_BYTES = 256 << 10
_NETWORK_ERRORS = (
    *(exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError),
    *(parsers.ResponseParserError, HTTPError, ConnectionError, TimeoutError),
)
_LOOK_UP_ERRORS = (
    *(exceptions.NoCredentialsError, exceptions.CredentialRetrievalError, exceptions.MetadataRetrievalError),
    # From a file that holds a token, or a program that gives credentials.
    OSError,
)
_BUSY_CODES = {
    *("SlowDown", "Throttling", "ThrottlingException", "RequestLimitExceeded", "TooManyRequests"),
    *("InternalError", "ServiceUnavailable", "IDPCommunicationError"),
    *("RequestTimeout", "IncompleteBody", "BadDigest", "ConditionalRequestConflict", "OperationAborted"),
}
_EXPIRED_CODES = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}
_PATH_STYLE_CODES = {"PathStyleRequestNotAllowed", "PathStyleDomainForbidden", "SecondLevelDomainForbidden"}
_USE_VIRTUAL_HOSTS = "Run `aws configure set s3.addressing_style virtual`, or set it in AWS_CONFIG_FILE, on every node."
_CHECK_CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and the bucket's policy."
_CHECK_NETWORK = "Check the network, the service and AWS_ENDPOINT_URL, then try again."


class S3Store(ObjectStore):
    def __init__(self, bucket: str, prefix: str, env: Mapping[str, str]) -> None:
        super().__init__(_S3Bucket(bucket, env), prefix, PATIENCE_SECONDS)


@dataclass(frozen=True)
class _Client:
    s3: Any
    credentials: Any


class _S3Bucket(Bucket):
    """`put_new` relies on S3's conditional writes."""

    batch = 1000
    keeps_folders = True

    def __init__(self, name: str, env: Mapping[str, str]) -> None:
        self.url = f"s3://{name}"
        self._name = name
        self._env = env

    def connect(self) -> _Client:
        session = Session(self._env)
        # A client made without credentials never looks for them again.
        if (credentials := session.get_credentials()) is None:
            raise exceptions.NoCredentialsError
        config = Config(
            connect_timeout=STALL_SECONDS,
            read_timeout=LONGEST_STALL_SECONDS,
            max_pool_connections=64,
            # Checkpoints carry their own checksums, and many S3 servers refuse the optional ones.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        s3 = session.create_client("s3", config=config)
        s3.meta.events.register("before-sign.s3.PutObject", _send_small_body_at_once)
        return _Client(s3, credentials)

    def refresh(self, client: _Client) -> None:
        try:
            client.credentials.get_frozen_credentials()
        except RuntimeError as error:  # The source gave credentials that have expired.
            raise exceptions.CredentialRetrievalError(provider=client.credentials.method, error_msg=error) from None

    def get(self, client: _Client, name: str, span: tuple[int, int] | None) -> Response | None:
        options = {"Range": f"bytes={span[0]}-{span[1]}"} if span else {}
        try:
            answer = client.s3.get_object(Bucket=self._name, Key=name, **options)
        except exceptions.ClientError as error:
            if _code(error) == "NoSuchKey":
                return None
            if _status(error) == 416:
                return Response.of(b"")
            raise
        body = answer["Body"]
        if "ContentLength" not in answer:
            return Response.of(body.read())
        return Response(answer["ContentLength"], body.read, body.close)

    def put(self, client: _Client, name: str, body: Upload, **options: Any) -> None:
        client.s3.put_object(Bucket=self._name, Key=name, Body=body, ContentLength=body.size, **options)

    def put_new(self, client: _Client, name: str, body: Upload, creator: str) -> bool:
        try:
            self.put(client, name, body, IfNoneMatch="*", Metadata={"creator": creator})
        except exceptions.ClientError as error:
            if _status(error) == 412:
                return False
            raise
        return True

    def creator(self, client: _Client, name: str) -> str | None:
        try:
            metadata = client.s3.head_object(Bucket=self._name, Key=name)["Metadata"]
        except exceptions.ClientError as error:
            if _status(error) == 404:
                return None
            raise
        return {key.lower(): value for key, value in metadata.items()}.get("creator")

    def page(self, client: _Client, prefix: str, *, shallow: bool, after: str, token: str | None, limit: int) -> Page:
        options = {"Delimiter": shallow and "/", "StartAfter": after, "ContinuationToken": token}
        given = {name: value for name, value in options.items() if value}
        page = client.s3.list_objects_v2(Bucket=self._name, Prefix=prefix, MaxKeys=limit, **given)
        names = [item["Key"] for item in page.get("Contents", ())]
        names += [item["Prefix"] for item in page.get("CommonPrefixes", ())]
        return Page(names, page["NextContinuationToken"] if page.get("IsTruncated") else None)

    def remove(self, client: _Client, names: list[str]) -> None:
        if len(names) == 1:
            client.s3.delete_object(Bucket=self._name, Key=names[0])
            return
        objects = [{"Key": name} for name in names]
        answer = client.s3.delete_objects(Bucket=self._name, Delete={"Objects": objects, "Quiet": True})
        if refusals := [refusal for refusal in answer.get("Errors", ()) if refusal.get("Code") != "NoSuchKey"]:
            names[:] = [refusal["Key"] for refusal in refusals]
            raise exceptions.ClientError({"Error": refusals[0]}, "DeleteObjects")

    def explain(self, error: Exception) -> Fault | None:
        cause, code, status = str(error), _code(error), _status(error)
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            return Fault(cause, "Check AWS_ENDPOINT_URL, or name the site's certificates in AWS_CA_BUNDLE.", False)
        if is_busy(status) or code in _BUSY_CODES or isinstance(error, _NETWORK_ERRORS):
            return Fault(getattr(error, "strerror", None) or cause, _CHECK_NETWORK, passing=True)
        if isinstance(error, _LOOK_UP_ERRORS) or code in _EXPIRED_CODES:
            return Fault(cause, _CHECK_CREDENTIALS, passing=True, stale=True)
        if not isinstance(error, exceptions.BotoCoreError | exceptions.ClientError | ValueError):
            return None
        if code == "NoSuchBucket":
            return Fault(cause, "Create the bucket, or correct its name.", passing=False)
        if code in _PATH_STYLE_CODES:
            return Fault(cause, _USE_VIRTUAL_HOSTS, passing=False)
        if (
            status in (401, 403)
            or code == "AccessDenied"
            or re.search("Credential|Token|Profile", type(error).__name__)
        ):
            # A key that has been replaced is found by the next request.
            return Fault(cause, _CHECK_CREDENTIALS, passing=False, stale=code != "AccessDenied")
        return Fault(cause, "Check the AWS_* variables, and that the server supports S3's conditional writes.", False)


def _send_small_body_at_once(request: Any, **event: Any) -> None:
    """botocore waits for the server's leave before any body. That round trip takes longer than a small body does."""
    if int(request.headers["Content-Length"]) <= _SMALL_BODY_BYTES:
        del request.headers["Expect"]


def _status(error: Exception) -> int:
    if not isinstance(error, exceptions.ClientError):
        return 0
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _code(error: Exception) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, exceptions.ClientError) else ""
