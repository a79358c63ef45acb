"""The part of KubeRay 1.6's RayJob CRD that rayjob.yaml uses, as strict pydantic models.

No package distributes the CRD. The names, types, enums and required fields follow
ray-operator/apis/ray/v1/ray{job,cluster}_types.go, from which the CRD is generated, and the cross-field rules follow
the operator's validation.go. Pod templates are validated against Kubernetes' published schema.
"""

from typing import Annotated, Any, Literal

import kubernetes_validate
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt, model_validator
from pydantic.alias_generators import to_camel

KUBERNETES_VERSION = "1.33"


def validate_pod_template(template):
    kubernetes_validate.validate({"apiVersion": "v1", "kind": "Pod", **template}, KUBERNETES_VERSION, strict=True)
    assert set(template.get("metadata", ())) <= {"annotations", "finalizers", "labels", "name", "namespace"}
    assert template["spec"].get("restartPolicy") == "Never", "the submitter Job and the v2 autoscaler require it"
    return template


PodTemplate = Annotated[dict[str, Any], AfterValidator(validate_pod_template)]


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, alias_generator=to_camel)


class AuthOptions(Schema):
    mode: Literal["disabled", "token"] = "token"


class AutoscalerOptions(Schema):
    version: Literal["v1", "v2"] | None = None
    idle_timeout_seconds: NonNegativeInt | None = None


class HeadGroupSpec(Schema):
    template: PodTemplate
    ray_start_params: dict[str, str] = {}
    service_type: Literal["ClusterIP", "NodePort", "LoadBalancer"] | None = None


class WorkerGroupSpec(Schema):
    group_name: str
    template: PodTemplate
    min_replicas: NonNegativeInt
    max_replicas: NonNegativeInt
    replicas: NonNegativeInt = 0
    ray_start_params: dict[str, str] = {}


class RayClusterSpec(Schema):
    head_group_spec: HeadGroupSpec
    worker_group_specs: list[WorkerGroupSpec] = []
    ray_version: str | None = None
    auth_options: AuthOptions | None = None
    autoscaler_options: AutoscalerOptions | None = None
    enable_in_tree_autoscaling: bool = False

    @model_validator(mode="after")
    def validate_token_support(self):
        if self.auth_options and self.auth_options.mode == "token":
            assert self.ray_version and tuple(map(int, self.ray_version.split("."))) >= (2, 52)
        return self

    @model_validator(mode="after")
    def validate_autoscaling(self):
        assert all(group.min_replicas <= group.max_replicas for group in self.worker_group_specs)
        head_variables = {
            item["name"] for item in self.head_group_spec.template["spec"]["containers"][0].get("env", ())
        }
        assert not head_variables & {"RAY_enable_autoscaler_v2", "RAY_REDIS_ADDRESS", "REDIS_USERNAME"}
        return self


class RayJobSpec(Schema):
    entrypoint: str
    ray_cluster_spec: RayClusterSpec
    submitter_pod_template: PodTemplate | None = None
    backoff_limit: NonNegativeInt = 0
    shutdown_after_job_finishes: bool = False


class RayJob(Schema):
    api_version: Literal["ray.io/v1"]
    kind: Literal["RayJob"]
    metadata: dict[Literal["name"], Annotated[str, Field(pattern="^[a-z]([-a-z0-9]{0,45}[a-z0-9])?$")]]
    spec: RayJobSpec
