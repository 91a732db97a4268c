"""As much of the Hugging Face hub's HTTP interface as downloading needs, served from folders."""

import hashlib
import json
import os
import re
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

FILE = re.compile(r"/(?:datasets/)?(?P<repo>me/\w+)/resolve/(?P<revision>\w+)/(?P<path>.+)")
API = re.compile(r"/api/\w+/(?P<repo>me/\w+)(?:/(?P<call>revision|tree|paths-info)/(?P<revision>\w+)/?(?P<path>.*))?")


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cache, self.url = cache, f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.commits = {}
        # Files by name that can't be had: refused here, refused by Xet's storage, or sent on to https for a proxy.
        self.forbidden, self.on_xet, self.on_https = set(), set(), set()
        # For ranges of files: whether they are served, which of the coming requests are cut off, and what was sent.
        self.serves_ranges, self.cut_off, self.sent = True, [], []
        shutil.rmtree(self.cache, ignore_errors=True)

    def environment(self):
        """For a process whose clients are to use this hub, and no other."""
        others = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        quiet = {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        return others | quiet | {"HF_ENDPOINT": self.url, "HF_HOME": str(self.cache)}

    def push(self, repo, folder):
        """Make a folder's files the repository's main branch."""
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[repo, commit] = self.commits[repo, "main"] = commit, files
        return commit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.startswith("/xet"):
            access = {"Cas-Url": f"{self.server.url}/xet", "Access-Token": "any", "Token-Expiration": 2**32}
            headers = {f"X-Xet-{name}": value for name, value in access.items()}
            body = {"casUrl": access["Cas-Url"], "accessToken": "any", "exp": 2**32}
            return self.answer(200 if path == "/xet-token" else 403, json.dumps(body).encode(), headers)
        match = FILE.fullmatch(path) or API.fullmatch(path)
        if match and match.re is FILE and match["repo"] == "me/gated":
            return self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        if not (found := match and self.server.commits.get((match["repo"], match["revision"] or "main"))):
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        commit, files = found
        folders = {str(parent) for name in files for parent in PurePosixPath(name).parents} - {"."}
        if match["path"] and match["path"] not in (*files, *folders):
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if match.re is FILE:
            headers = {"X-Repo-Commit": commit, "ETag": tags[match["path"]]}
            if match["path"] in self.server.on_https and self.command == "GET":
                return self.answer(302, b"", {"Location": self.server.url.replace("http:", "https:") + self.path})
            if match["path"] in self.server.on_xet:
                headers |= {"X-Xet-Hash": "1" * 64, "X-Xet-Refresh-Route": f"{self.server.url}/xet-token"}
            if "Range" in self.headers and match["path"] not in self.server.forbidden:
                return self.answer_range(files[match["path"]], headers)
            return self.answer(403 if match["path"] in self.server.forbidden else 200, files[match["path"]], headers)
        listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]
        listing += [{"type": "directory", "path": name, "oid": commit} for name in sorted(folders)]
        if match["call"] == "tree":
            inside = [entry for entry in listing if entry["path"].startswith(f"{match['path']}/".lstrip("/"))]
            depth = f"{match['path']}/".lstrip("/").count("/")
            is_deep = "recursive=true" in self.path.lower()
            listing = [entry for entry in inside if is_deep or entry["path"].count("/") == depth]
        about = {"id": match["repo"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, json.dumps(listing if match["call"] in ("tree", "paths-info") else about).encode(), {})

    do_HEAD = do_POST = do_GET

    def answer_range(self, content, headers):
        first, _, last = self.headers["Range"].removeprefix("bytes=").partition("-")
        part = content[int(first) : int(last or len(content)) + 1] if self.server.serves_ranges else content
        self.server.sent.append(len(part))
        if self.server.serves_ranges:
            headers |= {"Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"}
        if self.server.cut_off and self.server.cut_off.pop(0):
            headers, part = headers | {"Content-Length": len(part)}, part[: len(part) // 2]
        self.answer(206 if self.server.serves_ranges else 200, part, headers)

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class RefusingProxy(Handler):
    def do_CONNECT(self):
        self.answer(407, b"", {})
