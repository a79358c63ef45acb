"""rayjob.yaml, checked against the RayJob schema and run by Ray's KubeRay provider against a fake API server."""

import copy
import json

import jsonpatch
import kubernetes_validate
import pytest
import yaml
from ray.autoscaler._private.kuberay import node_provider
from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer
from ray.autoscaler.v2.instance_manager.cloud_providers.kuberay.cloud_provider import KubeRayProvider

from stillroom.common.ray_internals import read_kuberay_autoscaler_config
from stillroom.training.scaling_limits import ScalingLimits
from tests.cluster.rayjob_schema import KUBERNETES_VERSION, RayJob


def load_manifests(directory):
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all((directory / "rayjob.yaml").read_text())}


def get_pod_templates(job):
    cluster = job["spec"]["rayClusterSpec"]
    templates = {"submitter": job["spec"]["submitterPodTemplate"], "head": cluster["headGroupSpec"]["template"]}
    return templates | {group["groupName"]: group["template"] for group in cluster["workerGroupSpecs"]}


class FakeKubernetesApi(node_provider.IKubernetesHttpApiClient):
    """Holds the RayCluster that the operator creates for `job`. It has no pods."""

    def __init__(self, job):
        metadata = {"name": "team", "namespace": "ml", "resourceVersion": "1"}
        self.ray_cluster = {"metadata": metadata, "spec": job["spec"]["rayClusterSpec"]}

    def get(self, path):
        if path == "rayclusters/team":
            return copy.deepcopy(self.ray_cluster)
        assert path.startswith("pods"), path
        return {"metadata": {"resourceVersion": "1"}, "items": []}

    def patch(self, path, payload, content_type=None):
        assert path == "rayclusters/team"
        self.ray_cluster = jsonpatch.apply_patch(self.ray_cluster, payload)
        return self.ray_cluster

    def delete(self, path):
        raise AssertionError(f"Unexpected request: DELETE {path}")


@pytest.fixture
def kubernetes_api(render_cluster, monkeypatch):
    api = FakeKubernetesApi(load_manifests(render_cluster("kuberay nodes=3 gpus=4 cpu_nodes=2"))["RayJob"])
    monkeypatch.setattr(node_provider, "KubernetesHttpApiClient", lambda namespace: api)
    return api


def test_manifests_match_their_schemas(render_cluster):
    manifests = load_manifests(render_cluster("kuberay efa=4"))
    job = manifests.pop("RayJob")
    spec = RayJob.model_validate(job).spec
    assert spec.ray_cluster_spec.auth_options.mode == "token" and spec.shutdown_after_job_finishes
    for manifest in manifests.values():
        kubernetes_validate.validate(manifest, KUBERNETES_VERSION, strict=True)
    templates = get_pod_templates(job)
    assert templates["gpu"]["spec"]["containers"][0]["resources"]["limits"]["vpc.amazonaws.com/efa"] == "4"
    for template in templates.values():
        assert template["metadata"]["labels"] == manifests["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]
    for key in ("maxReplicas", "mountPath"):
        with pytest.raises((ValueError, kubernetes_validate.ValidationError)):
            RayJob.model_validate(json.loads(json.dumps(job).replace(key, "misspelled")))


@pytest.mark.parametrize(("arguments", "account"), [("name=team", "team"), ("service_account=existing", "existing")])
def test_pods_use_dedicated_service_account_and_only_head_mounts_token(render_cluster, arguments, account):
    manifests = load_manifests(render_cluster(f"kuberay {arguments}"))
    if account == "existing":
        assert "ServiceAccount" not in manifests
    else:
        assert manifests["ServiceAccount"]["metadata"]["name"] == account
    for role, template in get_pod_templates(manifests["RayJob"]).items():
        assert template["spec"]["serviceAccountName"] == account
        assert template["spec"]["automountServiceAccountToken"] == (role == "head")


def test_autoscaler_scales_each_group_up_to_its_bound(kubernetes_api):
    config = AutoscalingConfigProducer("team", "ml")()
    gpu_counts = {name: node["resources"].get("GPU", 0) for name, node in config["available_node_types"].items()}
    assert gpu_counts == {"headgroup": 0, "cpu": 0, "gpu": 4}
    provider = KubeRayProvider("team", config["provider"], gcs_client=None, k8s_api_client=kubernetes_api)
    provider.launch({"cpu": 9, "gpu": 1}, "request")
    assert [(error.node_type, error.count) for error in provider.poll_errors()] == [("cpu", 7)]
    assert [group["replicas"] for group in kubernetes_api.ray_cluster["spec"]["workerGroupSpecs"]] == [2, 1]


def test_job_reads_scaling_limits_from_ray_cluster(kubernetes_api, tmp_path, monkeypatch):
    (tmp_path / "namespace").write_text("ml")
    monkeypatch.setattr(node_provider, "IN_CLUSTER_TOKEN_PATH", str(tmp_path / "token"))
    limits = ScalingLimits.from_config(read_kuberay_autoscaler_config("team"), {"CPU": 8})
    assert limits == ScalingLimits(max_gpus=12, default_gpus=4, max_cpus_without_new_gpu_nodes=24)
