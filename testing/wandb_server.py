"""A local stand-in for the W&B server: runs with resuming, history streaming, artifacts and workspace views."""

import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ENTITY = "me"
TIMESTAMP = "2026-01-01T00:00:00"


@dataclass
class StoredRun:
    """A run's state. As on the real server, a history line is never overwritten."""

    attributes: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: str = "{}"
    exit_code: int | None = None
    used_artifact_ids: list = field(default_factory=list)


class WandbServer(ThreadingHTTPServer):
    """Listens on a free loopback port. Each `resolve_*` method answers the GraphQL operation of that name."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.status_code = 200
        self.runs = {}
        self.artifacts = {}
        self.uploads = {}
        self.views_by_project = {}

    def resolve_query(self, query, variables):
        if "upsertModel" in query:
            return self.resolve_upsert_model(variables["input"])
        if "upsertView" in query:
            return self.resolve_upsert_view(variables)
        operation_name = re.search(r"(?:query|mutation) (\w+)", query)[1]
        method_name = "resolve" + re.sub("[A-Z]+", lambda match: f"_{match[0].lower()}", operation_name)
        if hasattr(self, method_name):
            return getattr(self, method_name)(variables)
        viewer = {"id": "1", "entity": ENTITY, "username": ENTITY, "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}, "project": None}

    def resolve_run_resume_status(self, variables):
        bucket = None
        if run := self.runs.get(variables["name"]):
            bucket = self._describe_run(variables["name"]) | {
                "summaryMetrics": run.summary,
                "logLineCount": 0,
                "eventsLineCount": 0,
                "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
                "eventsTail": "[]",
                "tags": run.attributes.get("tags", []),
                "wandbConfig": '{"t": {}}',
            }
        return {"model": self._describe_project(variables["project"]) | {"bucket": bucket}}

    def resolve_upsert_bucket(self, variables):
        run_id = variables["name"] or variables["id"]
        run = self.runs.setdefault(run_id, StoredRun())
        run.attributes |= {name: value for name, value in variables.items() if value is not None}
        return {"upsertBucket": {"bucket": self._describe_run(run_id), "inserted": True}}

    def resolve_create_run_files(self, variables):
        files = [{"name": name, "uploadUrl": f"{self.url}/{variables['run']}/{name}"} for name in variables["files"]]
        return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}

    def resolve_create_artifact(self, variables):
        artifact_id = f"artifact-{len(self.artifacts)}"
        self.artifacts[artifact_id] = variables["input"] | {"state": "PENDING"}
        artifact = {"id": artifact_id, "state": "PENDING", "artifactSequence": {"latestArtifact": None}}
        return {"createArtifact": {"artifact": artifact}}

    def resolve_create_artifact_manifest(self, variables):
        return {"createArtifactManifest": self._describe_manifest(variables["artifactID"])}

    def resolve_update_artifact_manifest(self, variables):
        return {"updateArtifactManifest": self._describe_manifest(variables["artifactManifestID"])}

    def resolve_create_artifact_files(self, variables):
        edges = []
        for file in variables["input"]["artifactFiles"]:
            node = {"uploadUrl": f"{self.url}/{file['artifactID']}/{file['name']}", "uploadHeaders": []}
            edges.append({"node": node | {"artifact": {"id": file["artifactID"]}}})
        return {"createArtifactFiles": {"files": {"edges": edges}}}

    def resolve_commit_artifact(self, variables):
        self.artifacts[variables["artifactID"]]["state"] = "COMMITTED"
        return {"commitArtifact": {"artifact": {"id": variables["artifactID"], "digest": ""}}}

    def resolve_artifact_membership_by_name(self, variables):
        membership = None
        for artifact_id, artifact in self.artifacts.items():
            if variables["name"] == f"{artifact['artifactCollectionName']}:latest":
                membership = self._describe_membership(artifact_id)
        return {"project": {"artifactCollectionMembership": membership}}

    def resolve_artifact_by_id(self, variables):
        return {"artifact": self._describe_membership(variables["id"])["artifact"]}

    def resolve_use_artifact(self, variables):
        self.runs[variables["runName"]].used_artifact_ids.append(variables["artifactID"])
        return {"useArtifact": {"artifact": {"id": variables["artifactID"]}}}

    def resolve_upsert_model(self, project):
        self.views_by_project[project["entityName"], project["name"]] = {}
        return {"upsertModel": {"project": {"name": project["name"]}, "inserted": True}}

    def resolve_upsert_view(self, variables):
        views = self.views_by_project[variables["entityName"], variables["projectName"]]
        view = variables | {"id": variables.get("id") or f"view-{len(views)}"}
        views[view["id"]] = view
        return {"upsertView": {"view": view, "inserted": "id" not in variables}}

    def resolve_view(self, variables):
        views = self.views_by_project.get((variables["entityName"], variables["name"]))
        if views is None:
            return {"project": None}
        edges = [{"node": view} for view in views.values() if view["name"] == variables["viewName"]]
        return {"project": {"allViews": {"edges": edges}}}

    def append_file_stream(self, run_id, request):
        run, files = self.runs[run_id], request.get("files", {})
        if chunk := files.get("wandb-history.jsonl"):
            existing_count = max(0, len(run.history) - chunk["offset"])
            run.history += [json.loads(line) for line in chunk["content"][existing_count:]]
        if chunk := files.get("wandb-summary.json"):
            run.summary = chunk["content"][-1]
        run.exit_code = request.get("exitcode", run.exit_code)

    def _describe_project(self, name):
        return {"id": name, "internalId": name, "name": name, "entity": {"id": ENTITY, "name": ENTITY}}

    def _describe_run(self, run_id):
        run = self.runs[run_id]
        return {
            "id": run_id,
            "name": run_id,
            "displayName": run.attributes.get("displayName"),
            "config": run.attributes.get("config", "{}"),
            "project": self._describe_project(run.attributes["project"]),
            "historyLineCount": len(run.history),
        }

    def _describe_manifest(self, artifact_id):
        file = {"id": artifact_id, "uploadUrl": f"{self.url}/{artifact_id}/wandb_manifest.json", "uploadHeaders": []}
        return {"artifactManifest": {"id": artifact_id, "file": file}}

    def _describe_membership(self, artifact_id):
        stored = self.artifacts[artifact_id]
        collection = {
            "__typename": "ArtifactSequence",
            "name": stored["artifactCollectionName"],
            "project": self._describe_project(stored["projectName"]),
        }
        version = {"id": artifact_id, "versionIndex": 0, "createdAt": TIMESTAMP, "aliases": []}
        artifact = version | {
            **dict.fromkeys(["description", "historyStep", "commitHash", "updatedAt"]),
            **dict.fromkeys(["ttlDurationSeconds", "size", "fileCount"], 0),
            **{key: stored[key] for key in ("state", "digest", "metadata")},
            "artifactSequence": collection,
            "artifactType": {"name": stored["artifactTypeName"]},
            "ttlIsInherited": False,
            "tags": [],
        }
        return version | {"artifactCollection": collection, "artifact": artifact}


class RequestHandler(BaseHTTPRequestHandler):
    """Routes GraphQL queries, file streams and uploads to the `WandbServer`."""

    def do_POST(self):
        request = json.loads(self._read_body())
        if match := re.fullmatch(r"/files/[^/]+/[^/]+/([^/]+)/file_stream", self.path):
            self.server.append_file_stream(match[1], request)
            self._send_json({})
        else:
            self._send_json({"data": self.server.resolve_query(request["query"], request.get("variables") or {})})

    def do_PUT(self):
        self.server.uploads[self.path] = self._read_body()
        self._send_json({})

    def log_message(self, *_):
        pass

    def _read_body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def _send_json(self, value):
        body = json.dumps(value).encode()
        self.send_response(self.server.status_code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
