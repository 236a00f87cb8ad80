"""Enough of the Hub's HTTP interface, on 127.0.0.1, for the real clients to push and pull."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

WRITE_TOKEN, READ_TOKEN = "hf_write", "hf_read"
FAILING_REPO = "lab/failing"  # it takes no large file
LARGE = (".safetensors", ".parquet")


def digest(content):
    return hashlib.sha256(content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.large_files = {}, set(), {}

    def revision(self, repo):
        return digest(repr(sorted(self.repos[repo].items())).encode())[:40]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        found = re.fullmatch(
            r"/(?:api/)?(?:models/|datasets/)?(\w+/[\w-]+)(?:/(\w+)/[^/]+/?(.*))?",
            unquote(url.path),
        )
        repo, action, path = found.groups() if found else (None, None, None)
        if repo not in hub.repos:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        files, revision = hub.repos[repo], hub.revision(repo)
        if action in (None, "revision"):
            siblings = [{"rfilename": name} for name in files]
            return self.reply(
                {"id": repo, "sha": revision, "siblings": siblings, "private": repo in hub.private}
            )
        if action == "resolve" and path in files:
            return self.reply(files[path], ETag=f'"{digest(files[path])}"', X_Repo_Commit=revision)
        entries = (
            self.entries(repo, path, "recursive=true" in url.query.lower())
            if action == "tree"
            else []
        )
        if entries:
            return self.reply(entries)
        return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=revision)

    do_HEAD = do_GET

    def entries(self, repo, folder, recursive):
        files = self.server.repos[repo]
        every = [
            {"type": "file", "path": n, "size": len(c), "oid": digest(c)[:40]}
            for n, c in files.items()
        ]
        folders = {name.rpartition("/")[0] for name in files} - {""}
        every += [{"type": "directory", "path": name, "oid": "0" * 40} for name in folders]
        if recursive:
            return [
                entry for entry in every if not folder or entry["path"].startswith(f"{folder}/")
            ]
        return [entry for entry in every if entry["path"].rpartition("/")[0] == folder]

    def do_PUT(self):
        content = self.body()
        if FAILING_REPO in self.path:
            return self.reply({}, 400)
        self.server.large_files[digest(content)] = content
        return self.reply({})

    def do_POST(self):
        hub, body, path = self.server, self.body(), urlsplit(self.path).path
        if path == "/api/validate-yaml":
            return self.reply({"errors": [], "warnings": []})
        if found := re.fullmatch(r"/api/\w+/(.+)/paths-info/.*", path):
            return self.reply(
                [
                    e
                    for e in self.entries(found[1], "", True)
                    if f"={e['path']}&" in unquote(body.decode()) + "&"
                ]
            )
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token != WRITE_TOKEN:
            return self.reply({"error": "refused"}, 403 if token == READ_TOKEN else 401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            if repo not in hub.repos and (
                asked.get("private") or asked.get("visibility") == "private"
            ):
                hub.private.add(repo)
            hub.repos.setdefault(repo, {})
            return self.reply(
                {"url": f"{hub.url}/{'datasets/' * (asked.get('type') == 'dataset')}{repo}"}
            )
        if path.endswith("/info/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{hub.url}/upload{path}"}}}
            return self.reply({"objects": [each | upload for each in json.loads(body)["objects"]]})
        repo, action = re.fullmatch(r"/api/\w+/(.+)/(preupload|commit)/main", path).groups()
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = [
                {
                    "path": p,
                    "uploadMode": "lfs" if p.endswith(LARGE) else "regular",
                    "shouldIgnore": False,
                }
                for p in paths
            ]
            return self.reply({"files": modes})
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                hub.repos[repo][value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                hub.repos[repo][value["path"]] = hub.large_files[value["oid"]]
            elif line["key"] == "deletedFile":
                del hub.repos[repo][value["path"]]
        return self.reply(
            {
                "commitUrl": f"{hub.url}/{repo}/commit/{hub.revision(repo)}",
                "commitOid": hub.revision(repo),
            }
        )


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
