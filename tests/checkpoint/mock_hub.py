"""A server on loopback that speaks enough of both hubs' protocols for their own libraries to download from it.

Like some mirrors of Hugging Face, it has no tree listing.
"""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_REPO = r"(?P<repo>[^/]+/[^/]+)"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # id -> name -> content
        self.revisions = {}  # a revision -> its files, where they are not the repository's newest
        self.token = None  # once set, every repository is private
        # "listing", "revision" (a listing of one), "file" or a file's name -> the status and headers to answer with
        self.failures = {}
        self.requests = 0
        self.paths = set()
        self.sent = []  # the names of the files whose whole content went out
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        url = urlsplit(self.path)
        self.server.paths.add(url.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        for pattern, route in _ROUTES.items():
            if match := re.fullmatch(pattern, unquote(url.path)):
                name = match.groupdict().get("name") or query.get("FilePath")
                failure = self._failure(match["repo"], name, modelscope=url.path.startswith("/api/v1/"))
                if failure:
                    return self._send(*failure)
                files = self.server.revisions.get(match.groupdict().get("revision"))
                return route(self, files or self.server.repos[match["repo"]], name)
        return self._send(404, {})

    do_HEAD = do_GET

    def _failure(self, repo, name, modelscope):
        hub, authorization = self.server, self.headers["Authorization"]
        if hub.token and authorization not in (None, f"Bearer {hub.token}"):
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}
        if repo not in hub.repos or (hub.token and not authorization):
            # Hugging Face does not tell a stranger whether a repository exists.
            return 404 if modelscope or authorization else 401, {"X-Error-Code": "RepoNotFound"}
        if "/revision/" in self.path and "revision" in hub.failures:
            return hub.failures["revision"]
        return hub.failures.get(name) or hub.failures.get("file" if name else "listing")

    def _info(self, files, _):
        self._send(
            200, {}, {"id": "mock", "sha": commit_of(files), "siblings": [{"rfilename": name} for name in files]}
        )

    def _modelscope_tree(self, files, _):
        entries = [{"Path": name, "Size": len(data), "Sha256": _sha(data)} for name, data in files.items()]
        self._send(200, {}, {"Code": 200, "Success": True, "Data": {"Files": entries}})

    def _file(self, files, name):
        headers = {"ETag": f'"{_sha(files[name])}"', "X-Repo-Commit": commit_of(files)}
        start = re.fullmatch(r"bytes=0-(\d+)", self.headers["Range"] or "")
        if start and "/resolve/" in self.path:
            return self._send(206, headers, files[name][: int(start[1]) + 1])
        if self.command == "GET":
            self.server.sent.append(name)
        return self._send(200, headers, files[name])

    def _send(self, status, headers, content=b"{}"):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


_ROUTES = {
    rf"/api/models/{_REPO}(/revision/(?P<revision>[\w./]+))?": _Handler._info,
    rf"/{_REPO}/resolve/(?P<revision>\w+)/(?P<name>.+)": _Handler._file,
    rf"/api/v1/models/{_REPO}/repo/files": _Handler._modelscope_tree,
    rf"/api/v1/models/{_REPO}/repo": _Handler._file,
}


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _sha(content):
    return hashlib.sha256(content).hexdigest()


def commit_of(files):
    return _sha(b"".join(files.values()))[:40]
