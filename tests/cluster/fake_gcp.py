"""A fake Compute Engine behind Google's real API client, and a fake `gcloud` that records what account.sh grants."""

import json
import re
import shlex
import subprocess
from importlib import resources
from urllib.parse import parse_qs, urlsplit

import httplib2
import jsonschema

from tests.cluster.cluster_files import write_stub_programs

PREDEFINED_ROLES = {
    "roles/compute.networkUser": {"compute.subnetworks.use", "compute.subnetworks.useExternalIp"},
    "roles/iam.serviceAccountUser": {"iam.serviceAccounts.actAs"},
}


def build_instance_validator():
    """Convert the Instance schema of Google's discovery document to a JSON schema that allows no other keys."""

    def convert_schema(schema):
        if "$ref" in schema:
            return {"$ref": f"#/$defs/{schema['$ref']}"}
        converted = {key: schema[key] for key in ("type", "enum") if schema.get(key, "any") != "any"}
        if "items" in schema:
            converted["items"] = convert_schema(schema["items"])
        if "properties" in schema:
            properties = {key: convert_schema(value) for key, value in schema["properties"].items()}
            converted |= {"properties": properties, "additionalProperties": False}
        return converted

    document = json.loads(
        (resources.files("googleapiclient") / "discovery_cache/documents/compute.v1.json").read_text()
    )
    schemas = {name: convert_schema(schema) for name, schema in document["schemas"].items()}
    return jsonschema.Draft202012Validator({"$defs": schemas, "$ref": "#/$defs/Instance"})


def run_account_script(script, gcloud_stub='printf "%s\\t" "$@" >> gcloud.log; echo >> gcloud.log'):
    """Run account.sh with a stub as the only program on PATH. Return the words and options of each gcloud call."""
    write_stub_programs(script.parent / "bin", {"gcloud": gcloud_stub})
    (script.parent / "gcloud.log").write_text("")
    subprocess.run(["/bin/bash", script], cwd=script.parent, env={"PATH": script.parent / "bin"}, check=True)
    calls = []
    for line in (script.parent / "gcloud.log").read_text().splitlines():
        arguments = line.rstrip("\t").split("\t")
        words = shlex.join(argument for argument in arguments if not argument.startswith("--"))
        options = dict(argument[2:].partition("=")[::2] for argument in arguments if argument.startswith("--"))
        calls.append((words, options))
    return calls


def get_grants(gcloud_calls, account):
    """Return (permission, resource pattern) for each permission that `gcloud_calls` give to the service `account`."""
    roles = dict(PREDEFINED_ROLES)
    grants = []
    for words, options in gcloud_calls:
        *command, name = words.split()
        if words.startswith("iam roles create"):
            roles[f"projects/{options['project']}/roles/{name}"] = set(options["permissions"].split(","))
        elif command[-1] == "add-iam-policy-binding" and options["member"] == f"serviceAccount:{account}":
            if prefix := re.search(r'resource\.name\.startsWith\("(.*)"\)$', options.get("condition", "")):
                pattern = f"{re.escape(prefix[1])}.*"
            elif command[0] == "projects":
                pattern = f"projects/{name}(/.*)?"
            else:
                pattern = f"(.*/)?{re.escape(name)}"
            grants += [(permission, pattern) for permission in roles.get(options["role"], {options["role"]})]
    return grants


class FakeComputeEngine:
    """Serves the instance API in place of `httplib2.Http.request`, and fails the test on any other request."""

    def __init__(self):
        self.instances = {}
        self.required_permissions = []
        """(permission, resource) for each request, from Compute Engine's API reference."""
        self._validator = build_instance_validator()

    def handle_request(self, uri, method="GET", body=None, **_):
        url = urlsplit(uri)
        match = re.fullmatch(r"/compute/v1/(projects/[^/]+/zones/[^/]+)/(\w+)/?([^/]*)/?(\w*)", url.path)
        assert match, f"Unexpected request: {method} {uri}"
        zone, collection, name, action = match.groups()
        resource, response = f"{zone}/{collection}/{name}", {"name": "operation", "status": "DONE"}
        if collection == "operations":
            self._require("compute.zoneOperations.get", resource)
        elif method == "GET" and not name:
            self._require("compute.instances.list", zone)
            labels = re.findall(r"\(labels\.(\S+) = (\S+?)\)", parse_qs(url.query)["filter"][0])
            response = {"items": [item for item in self.instances.values() if set(labels) <= item["labels"].items()]}
        elif method == "GET":
            self._require("compute.instances.get", resource)
            response = self.instances[name]
        elif method == "POST" and not name:
            self._insert_instance(zone, json.loads(body))
        elif action == "setLabels":
            self._require("compute.instances.setLabels", resource)
            self.instances[name]["labels"] = json.loads(body)["labels"]
        else:
            assert method == "DELETE", f"Unexpected request: {method} {uri}"
            self._require("compute.instances.delete", resource)
            del self.instances[name]
        return httplib2.Response({"status": 200}), json.dumps(response).encode()

    def _insert_instance(self, zone, instance):
        self._validator.validate(instance)
        name, [interface] = instance["name"], instance["networkInterfaces"]
        assert re.fullmatch(r"[a-z][-a-z0-9]{0,62}", name)
        for action in ("create", "setLabels", "setMetadata", "setServiceAccount"):
            self._require(f"compute.instances.{action}", f"{zone}/instances/{name}")
        self._require("compute.disks.create", f"{zone}/disks/{name}")
        self._require("compute.subnetworks.use", interface["subnetwork"])
        self._require("compute.subnetworks.useExternalIp", interface["subnetwork"])
        self._require("iam.serviceAccounts.actAs", instance["serviceAccounts"][0]["email"])
        host_index = len(self.instances) + 2
        interface["networkIP"] = f"10.42.0.{host_index}"
        interface["accessConfigs"][0]["natIP"] = f"192.0.2.{host_index}"
        self.instances[name] = instance | {"status": "RUNNING", "labelFingerprint": "0"}

    def _require(self, permission, resource):
        self.required_permissions.append((permission, resource))
