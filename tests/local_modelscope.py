"""As much of ModelScope's HTTP interface as downloading needs, after what its client sends and reads."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

ROUTE = re.compile(r"/api/v1/(?P<kind>model|dataset)s/(?P<repo>[^/]+/[^/]+)/repo(?P<listing>/files|/tree)?")


class ModelScope(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.tokens, self.served, self.clock = {}, {}, [], 1_700_000_000

    def push(self, repo, files, kind="model", tag=None):
        """Make a folder, or a dict of contents, the branch master. Returns the commit."""
        if isinstance(files, Path):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        self.clock += 1
        commit = hashlib.sha1(str(self.clock).encode()).hexdigest()
        before, tree = self.revisions.get((kind, repo, "master"), {}), {}
        for name, content in files.items():
            content = content.encode() if isinstance(content, str) else content
            tree[name] = before[name] if before.get(name, [None])[0] == content else (content, commit, self.clock)
        self.revisions.update({(kind, repo, revision): tree for revision in (commit, "master", tag) if revision})
        return commit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        route, query = ROUTE.fullmatch(url.path), dict(parse_qsl(url.query))
        tree = route and self.server.revisions.get((route["kind"], route["repo"], query["Revision"]))
        if not tree:
            return self.answer(404, {"Code": 404, "Message": "not found", "Success": False})
        if (token := self.server.tokens.get(route["repo"])) and self.headers["Authorization"] != f"Bearer {token}":
            return self.answer(403, {"Code": 403, "Message": "denied", "Success": False})
        if not route["listing"]:
            self.server.served.append(query["FilePath"])
            return self.answer(200, tree[query["FilePath"]][0])
        entries = [{"Path": folder, "Type": "tree"} for folder in sorted({str(Path(n).parent) for n in tree} - {"."})]
        for name, (content, commit, time) in tree.items():
            about = {"Size": len(content), "Sha256": hashlib.sha256(content).hexdigest()}
            entries.append({"Path": name, "Type": "blob", "Revision": commit, "CommittedDate": time} | about)
        size, page = int(query.get("PageSize", len(entries))), int(query.get("PageNumber", 1))
        return self.answer(200, {"Code": 200, "Success": True, "Data": {"Files": entries[(page - 1) * size :][:size]}})

    def answer(self, status, body):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
