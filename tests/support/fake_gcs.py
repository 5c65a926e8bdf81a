"""As much of Cloud Storage's JSON API as a store needs, in memory. It is written from Google's reference.

It has preconditions, paging, ranges, resumable uploads and batches, and checks no credentials.
"""

import bisect
import email
import itertools
import json
import re
import threading
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

BUCKET = "grug"
_LONGEST_PAGE, _LARGEST_BATCH = 1000, 100
_ROUTE = re.compile(r"(?:/(upload|download))?/storage/v1/b/([^/]+)/o(?:/([^/]+))?")


@dataclass(frozen=True)
class Stored:
    data: bytes
    metadata: dict = field(default_factory=dict)
    generation: int = 1


class FakeGcs(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects: dict[str, Stored] = {}
        self._uploads = {}
        self._numbers = itertools.count(1)
        self._lock = threading.RLock()

    def handle_error(self, request, client_address):
        """Connections are cut on purpose."""

    def answer(self, method, target, headers, body):
        """Returns a status, headers, and bytes or JSON."""
        url = urlsplit(target)
        query = dict(parse_qsl(url.query))
        if (method, url.path) == ("POST", "/batch/storage/v1"):
            return self._batch(headers, body)
        if not (route := _ROUTE.fullmatch(url.path)):
            return _error(400, f"The fake does not know {method} {target}")
        service, bucket, name = route[1], route[2], unquote(route[3] or "")
        if bucket != BUCKET:
            return _error(404, "The specified bucket does not exist.")
        with self._lock:
            if name and name not in self.objects:
                return _error(404, f"No such object: {bucket}/{name}")
            match method, service, bool(name):
                case "GET", None, False:
                    return self._list(query)
                case "GET", None, True:
                    return 200, {}, self._describe(name)
                case "GET", "download", True if query.get("alt") == "media":
                    return _download(self.objects[name].data, headers.get("Range"))
                case "DELETE", None, True:
                    del self.objects[name]
                    return 204, {}, b""
                case "POST", "upload", False if query.get("uploadType") == "resumable":
                    return self._begin_upload(f"http://{headers['Host']}{url.path}", query, json.loads(body))
                case "PUT", "upload", False:
                    return self._end_upload(query.get("upload_id"), body)
        return _error(400, f"The fake does not know {method} {target}")

    def _describe(self, name):
        stored = self.objects[name]
        numbers = {"size": str(len(stored.data)), "generation": str(stored.generation)}
        return {"bucket": BUCKET, "name": name, **numbers, **({"metadata": stored.metadata} if stored.metadata else {})}

    def _list(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        limit = min(int(query.get("maxResults", _LONGEST_PAGE)), _LONGEST_PAGE)
        names = sorted(self.objects)
        # A token is the first name of its page.
        first = bisect.bisect_left(names, max(prefix, query.get("startOffset", ""), query.get("pageToken", "")))
        items, prefixes, token = [], [], None
        for name in itertools.takewhile(lambda name: name.startswith(prefix), names[first:]):
            if prefixes and name.startswith(prefixes[-1]):
                continue
            if len(items) + len(prefixes) == limit:
                token = name
                break
            if delimiter and delimiter in name.removeprefix(prefix):
                prefixes.append(name[: name.index(delimiter, len(prefix)) + len(delimiter)])
            else:
                items.append(self._describe(name))
        page = {"kind": "storage#objects", "items": items, "prefixes": prefixes, "nextPageToken": token}
        return 200, {}, {key: value for key, value in page.items() if value}

    def _unmet(self, name, query):
        generation = self.objects[name].generation if name in self.objects else 0
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return _error(412, "At least one of the pre-conditions you specified did not hold.")
        return None

    def _begin_upload(self, address, query, resource):
        upload = f"upload-{next(self._numbers)}"
        self._uploads[upload] = query, resource
        given = urlencode({"uploadType": "resumable", "name": resource["name"], "upload_id": upload})
        opened = 200, {"Location": f"{address}?{given}"}, b""
        return self._unmet(resource["name"], query) or opened

    def _end_upload(self, upload, data):
        if upload not in self._uploads:
            return _error(404, "No such upload.")
        query, resource = self._uploads.pop(upload)
        if refusal := self._unmet(name := resource["name"], query):
            return refusal
        self.objects[name] = Stored(data, resource.get("metadata", {}), next(self._numbers))
        return 200, {}, self._describe(name)

    def _batch(self, headers, body):
        parts = email.message_from_string(f"Content-Type: {headers['Content-Type']}\n\n{body.decode()}").get_payload()
        if len(parts) > _LARGEST_BATCH:
            return _error(400, f"A batch may have {_LARGEST_BATCH} calls.")
        answers = [self.answer(*part.get_payload().split()[:2], {}, b"") for part in parts]
        kind, text = batch_answer([(status, content and json.dumps(content)) for status, _, content in answers])
        return 200, {"Content-Type": kind}, text.encode()


def batch_answer(answers):
    """The content type and the body of an answer to a batch, from each call's status and text."""
    parts = [
        f"--batch\r\nContent-Type: application/http\r\n\r\n"
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Length: {len(text)}\r\n\r\n{text or ''}\r\n"
        for status, text in answers
    ]
    return "multipart/mixed; boundary=batch", "".join(parts) + "--batch--\r\n"


def _download(data, span):
    if span is None:
        return 200, {}, data
    first, last = map(int, span.removeprefix("bytes=").split("-"))
    if first >= len(data):
        return _error(416, "The requested range cannot be satisfied.")
    return 206, {"Content-Range": f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"}, data[first : last + 1]


def _error(status, message):
    return status, {}, {"error": {"code": status, "message": message}}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            raise ConnectionError("the request ended early")
        status, headers, content = self.server.answer(self.command, self.path, self.headers, body)
        if isinstance(content, dict):
            headers, content = {"Content-Type": "application/json"}, json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def log_message(self, *arguments):
        pass
