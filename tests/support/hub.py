"""A web server on loopback that answers as the Hugging Face Hub does, with a second one for its large files."""

import contextlib
import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Hub:
    def __init__(self):
        self.commits = {}
        """The folder of each (repository, commit)."""
        self.heads = {}
        self.token = None
        self.has_ranges = True
        self.faults = []
        """Statuses that the next requests for weights get."""
        self.sent = []
        """The file's name and the number of bytes of each answer with a body."""
        self.leaked_token = False

    def publish(self, repository, folder):
        commit = self.heads[repository] = hashlib.sha1(f"{len(self.commits)}".encode()).hexdigest()
        self.commits[repository, commit] = folder
        return commit

    def folder_url(self, repository):
        """The model as a folder on a plain web server."""
        return f"{self.files_url}/{repository}/resolve/{self.heads[repository]}"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, is_hub = self.server.hub, self.server.is_hub
        match = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/([^?]+).*", self.path)
        hub.leaked_token |= not is_hub and "Authorization" in self.headers
        is_refused = is_hub and hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"
        if not match or match[1] not in hub.heads or is_refused:
            return self.answer(401 if is_hub else 404, X_Error_Code="RepoNotFound")
        repository, revision, name = match.groups()
        commit = hub.heads[repository] if revision == "main" else revision
        if (repository, commit) not in hub.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if not (file := hub.commits[repository, commit] / name).is_file():
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if name.endswith(".safetensors"):
            if is_hub:
                return self.answer(302, Location=f"{hub.files_url}/{repository}/resolve/{commit}/{name}?signature=1")
            if hub.faults:
                return self.answer(hub.faults.pop(0))
        data, status = file.read_bytes(), 200
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X_Repo_Commit": commit}
        if hub.has_ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            data = data[int(span[1]) : int(span[2]) + 1]
            status = 206 if data else 416
        if self.command == "GET":
            hub.sent.append((name, len(data)))
        self.answer(status, data, **headers)

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """This process, and so its children, take it for the Hub, and have an empty cache and no token."""
    hub = Hub()
    with contextlib.ExitStack() as stack:
        for is_hub, name in ((True, "url"), (False, "files_url")):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
            server.hub, server.is_hub, server.block_on_close = hub, is_hub, False
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            setattr(hub, name, f"http://127.0.0.1:{server.server_port}")
        hub.env = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf/hub"),
            "HF_TOKEN": "hf_unknown",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        for name, value in hub.env.items():
            monkeypatch.setenv(name, value)
        yield hub
