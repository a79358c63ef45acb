"""A local stand-in for the Hugging Face Hub: repositories, commits, LFS uploads and downloads."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import yaml

TOKEN, OWNER = "hf_stand_in", "team"
REPOSITORY = r"([^/]+/[^/]+)"


@dataclass
class StoredRepository:
    is_private: bool
    files: dict = field(default_factory=dict)

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()

    @property
    def tags(self):
        card = self.files.get("README.md", b"").decode()
        return yaml.safe_load(card.split("---")[1]).get("tags", []) if card.startswith("---") else []


class HubServer(ThreadingHTTPServer):
    """Listens on a free loopback port. As on the real Hub, creating an existing repository does not change it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.lfs_objects, self.request_count = {}, {}, 0


class RequestHandler(BaseHTTPRequestHandler):
    def create_repository(self):
        request = json.loads(self.body)
        if request["organization"] != OWNER:
            return self.send_json({"error": "You don't have the rights to create a model here"}, 403)
        name = f"{OWNER}/{request['name']}"
        status = 409 if name in self.server.repositories else 200
        self.server.repositories.setdefault(name, StoredRepository(request.get("visibility") == "private"))
        self.send_json({"url": f"{self.server.url}/{name}"}, status)

    def describe_repository(self, name):
        if not (repository := self.server.repositories.get(name)):
            return self.send_json({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        siblings = [{"rfilename": path} for path in repository.files]
        description = {"id": name, "private": repository.is_private, "sha": repository.commit, "tags": repository.tags}
        self.send_json(description | {"siblings": siblings})

    def list_tree(self, name):
        files = self.server.repositories[name].files.items()
        self.send_json(
            [{"type": "file", "path": path, "size": len(data), "oid": get_oid(data)} for path, data in files]
        )

    def validate_card(self):
        self.send_json({})

    def choose_upload_modes(self):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".onnx")) else "regular" for path in paths}
        self.send_json(
            {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}
        )

    def start_lfs_uploads(self):
        objects = json.loads(self.body)["objects"]
        uploads = [item | {"actions": {"upload": {"href": f"{self.server.url}/lfs/{item['oid']}"}}} for item in objects]
        self.send_json({"transfer": "basic", "objects": uploads})

    def store_lfs_object(self):
        self.server.lfs_objects[hashlib.sha256(self.body).hexdigest()] = self.body
        self.send_json({})

    def apply_commit(self, name):
        repository = self.server.repositories[name]
        for line in map(json.loads, self.body.splitlines()):
            match line["key"], line["value"]:
                case "file", value:
                    repository.files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile", value:
                    repository.files[value["path"]] = self.server.lfs_objects[value["oid"]]
                case "deletedFile", value:
                    del repository.files[value["path"]]
        commit_url = f"{self.server.url}/{name}/commit/{repository.commit}"
        self.send_json({"commitUrl": commit_url, "commitOid": repository.commit})

    def send_file(self, name, path):
        repository = self.server.repositories[name]
        data = repository.files[path]
        self.send_bytes(data, 200, {"X-Repo-Commit": repository.commit, "ETag": f'"{get_oid(data)}"'})

    ROUTES = {
        "/api/repos/create": create_repository,
        "/api/validate-yaml": validate_card,
        f"/api/models/{REPOSITORY}(?:/revision/.+)?": describe_repository,
        f"/api/models/{REPOSITORY}/tree/.+": list_tree,
        "/api/models/.+/preupload/main": choose_upload_modes,
        f"/api/models/{REPOSITORY}/commit/main": apply_commit,
        r"/.+\.git/info/lfs/objects/batch": start_lfs_uploads,
        "/lfs/.+": store_lfs_object,
        f"/{REPOSITORY}/resolve/[^/]+/(.+)": send_file,
    }

    def route_request(self):
        self.server.request_count += 1
        self.body, path = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path).path
        if self.headers.get("Authorization") != f"Bearer {TOKEN}" and not path.startswith("/lfs/"):
            return self.send_json({"error": "Invalid credentials in Authorization header"}, 401)
        for pattern, method in self.ROUTES.items():
            if match := re.fullmatch(pattern, path):
                return method(self, *match.groups())
        self.send_json({"error": f"No route for {path}"}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = route_request

    def log_message(self, *_):
        pass

    def send_json(self, value, status=200, headers=None):
        self.send_bytes(json.dumps(value).encode(), status, {"Content-Type": "application/json"} | (headers or {}))

    def send_bytes(self, data, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(data))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)


def get_oid(data):
    return hashlib.sha1(data).hexdigest()
