"""A loopback HTTP server for files, which can misbehave, and which can play the hub."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


class Files(BaseHTTPRequestHandler):
    """`server.files` maps paths to bytes. A download uses up one of `faults`: a status, "drop" or "quota"."""

    def log_message(self, *args):
        pass

    def do_GET(self):
        self.send_file(self.server.files.get(urlparse(self.path).path))

    def parse_request(self):
        self.server.requests.append(self.raw_requestline.decode().split()[1])
        return super().parse_request()

    def send_file(self, body, **headers):
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "quota":
            return self.reply(429, b"", {"RateLimit": '"api";r=9;t=20, "resolvers";r=0;t=240'})
        if body is None or isinstance(fault, int):
            return self.reply(fault or 404, b"", {"Retry-After": "7"} if fault == 429 else headers)
        status, wanted = 200, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and self.server.ranges:
            start, end = int(wanted[1]), min(int(wanted[2] or len(body)) + 1, len(body))
            status, headers["Content-Range"], body = (
                206,
                f"bytes {start}-{end - 1}/{len(body)}",
                body[start:end],
            )
        self.reply(status, body, headers, len(body) // 2 if fault == "drop" else None)

    def reply(self, status, body, headers=(), sent=None):
        self.send_response(status)
        for key, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:sent])


class Hub(Files):
    """One dataset, me/data. `server.files` maps commits to their files, and `server.refs` names to commits."""

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        match = re.fullmatch(r"(?:/api)?/datasets/me/data(?:/([\w-]+)/(\w+)/?(.*))?", path)
        if not match:
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        verb, commit, name = match[1], self.server.refs.get(match[2] or "main", match[2]), match[3]
        files = self.server.files[commit]
        if verb == "resolve":
            etag = hashlib.sha1(files.get(name, b"")).hexdigest()
            headers = {"X-Repo-Commit": commit, "ETag": etag}
            if name not in files:
                return self.reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
            return self.send_file(files[name], **headers)
        entries = [{"type": "file", "path": p, "size": len(b), "oid": "0"} for p, b in files.items()]
        entries += [
            {"type": "directory", "path": p, "oid": "0"} for p in {p.split("/")[0] for p in files if "/" in p}
        ]
        if verb == "tree":
            prefix = f"{name}/" if name else ""
            deep = "recursive=true" in self.path.lower()
            answer = [
                e
                for e in entries
                if e["path"].startswith(prefix) and (deep or "/" not in e["path"][len(prefix) :])
            ]
            if not answer:
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        elif verb == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            answer = [e for e in entries if e["path"] in re.split(r'[=&"]', asked)]
        else:
            answer = {"id": "me/data", "sha": commit, "siblings": [{"rfilename": p} for p in files]}
        self.reply(200, json.dumps(answer).encode())

    do_HEAD = do_POST = do_GET


@contextmanager
def serve(files, handler=Files, ranges=True):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.files, server.faults, server.ranges = files, [], ranges
    server.requests = []
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.handle_error = lambda *args: None  # a reader may hang up early
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
