"""As much of both hubs' HTTP interfaces as uploading needs, after what their clients send and read."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = r"(me/[\w-]+)"
TOKEN = "hf_right"


class Uploads(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.private, self.blobs, self.requests, self.full = {}, {}, {}, [], False
        self.refuses_deletions, self.write_check = False, 200
        self.account = {"name": "me", "orgs": [], "auth": {"accessToken": {"role": "write"}}}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path, self.body = unquote(urlsplit(self.path).path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(path)
        status, body = 404, {"Code": 404, "Message": "not found", "Success": False}
        for pattern, route in ROUTES.items():
            if (match := re.fullmatch(pattern, path)) and ("me/" not in path or match[1] in self.server.files):
                status, body = 200, route(self, *match.groups())
        if path.startswith(("/api", "/openapi")) and TOKEN not in self.headers.get("Authorization", TOKEN):
            status, body = 401, {"error": "bad token"}
        if self.server.full and "/commit/" in path:
            status, body = 403, {"error": "no room"}
        if path.endswith("/auth-check/write"):
            status, body = self.server.write_check, {}
        body = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Type", "application/json")
        self.send_header("X-Error-Code", "RepoNotFound" if status == 404 else "")
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PUT = do_GET

    def create(self):
        asked = json.loads(self.body)
        repo = f"{asked.get('organization') or asked['Path']}/{asked.get('name') or asked['Name']}"
        self.server.files.setdefault(repo, {".gitattributes": b""})
        self.server.private.setdefault(repo, asked.get("visibility") == "private" or asked.get("Visibility") == 1)
        return {"url": f"{self.server.url}/{repo}"} | data({})

    def about(self, repo):
        siblings = [{"rfilename": name} for name in self.server.files[repo]]
        return {"id": repo, "private": self.server.private[repo], "siblings": siblings}

    def tree(self, repo):
        return [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.server.files[repo]]

    def listing(self, repo):
        return data({"Files": [{"Path": name, "Type": "blob", "Size": 1} for name in self.server.files[repo]]})

    def modes(self, repo):
        files = json.loads(self.body)["files"]
        return {"files": [{"path": one["path"], "uploadMode": "regular", "shouldIgnore": False} for one in files]}

    def commit(self, repo):
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                self.server.files[repo][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.server.files[repo][line["value"]["path"]]
        return {"commitUrl": f"{self.server.url}/{repo}/commit/{'0' * 40}", "commitOid": "0" * 40}

    def offer(self, repo):
        upload = {"actions": {"upload": {"href": f"{self.server.url}/blob"}}}
        return data({"objects": [one | upload for one in json.loads(self.body)["objects"]]})

    def blob(self):
        self.server.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
        return {}

    def actions(self, repo):
        for one in json.loads(self.body)["actions"]:
            if one["action"] == "delete" and self.server.refuses_deletions:
                return {"Code": 10010101007, "Success": False, "Message": "files can't be deleted with a token"}
            if one["action"] == "delete":
                del self.server.files[repo][one["path"]]
            else:
                content = self.server.blobs[one["sha256"]] if one["type"] == "lfs" else base64.b64decode(one["content"])
                self.server.files[repo][one["path"]] = content
        return data({})


def data(value):
    return {"Code": 200, "Success": True, "Data": value}


ROUTES = {
    "/api/whoami-v2": lambda handler: handler.server.account,
    "/api/validate-yaml": lambda handler: {},
    "/api/repos/create": Handler.create,
    f"/api/models/{REPO}": Handler.about,
    f"/api/models/{REPO}/tree/main": Handler.tree,
    f"/api/models/{REPO}/preupload/main": Handler.modes,
    f"/api/models/{REPO}/commit/main": Handler.commit,
    "/openapi/v1/users/me": lambda handler: {"success": True, "data": {"username": "me"}},
    f"/openapi/v1/models/{REPO}": lambda handler, repo: {"success": True, "data": handler.about(repo)},
    "/api/v1/models": Handler.create,
    f"/api/v1/models/{REPO}/repo/files": Handler.listing,
    f"/api/v1/repos/models/{REPO}/info/lfs/objects/batch": Handler.offer,
    "/blob": Handler.blob,
    f"/api/v1/repos/models/{REPO}/commit/master": Handler.actions,
}
