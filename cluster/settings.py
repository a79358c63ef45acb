"""The cluster types that `stillroom cluster` writes files for, and the settings of each.

Values are interpolated into YAML and shell commands, so each is restricted to characters that neither interprets.
"""

from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from stillroom.common.settings import Settings

DEFAULT_VENV = "~/.stillroom/venv"
MIN_SSH_PREFIX_LENGTH = 8


def _validate_ssh_range(network: IPv4Network) -> IPv4Network:
    if network.prefixlen < MIN_SSH_PREFIX_LENGTH:
        raise ValueError(f"{network} opens SSH to the internet; give your address or range, such as 203.0.113.7")
    return network


def _validate_private_file(name: str) -> str:
    path = Path(name).expanduser()
    if not path.is_file():
        raise ValueError(f"{name} is not a file")
    if path.stat().st_mode & 0o077:
        raise ValueError(f"other users can read {name}; run `chmod 600` on it")
    return name if name.startswith("~") else str(path.absolute())


def _validate_service_account(name: str) -> str:
    if name == "default":
        raise ValueError(
            "KubeRay would let every pod that uses `default` patch all pods in the namespace; name a dedicated "
            "service account, or omit this key to create one"
        )
    return name


def _split_commas(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


Identifier = Annotated[str, Field(pattern=r"^[a-zA-Z0-9][a-zA-Z0-9_.-]*$")]
SshSourceRange = Annotated[IPv4Network, AfterValidator(_validate_ssh_range)]
PrivateFile = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_~./-]+$"), AfterValidator(_validate_private_file)]


class ClusterSettings(Settings):
    """The settings of every cluster type."""

    TEMPLATES: ClassVar[tuple[str, ...]]
    NEXT_COMMANDS: ClassVar[tuple[str, ...]]
    """The commands that a user runs after the files are written."""

    name: str = Field("stillroom", pattern=r"^[a-z][a-z0-9-]{0,18}[a-z0-9]$")
    """The name of the cluster, and the prefix of its resources."""


class RayLauncherSettings(ClusterSettings):
    """A cluster that `ray up` starts."""

    secrets: PrivateFile | None = None
    """A file of NAME=value lines, such as WANDB_API_KEY and HF_TOKEN, that is copied to every node over SSH."""


class AutoscalingSettings(ClusterSettings):
    """A cluster with a CPU head, a group of CPU nodes and a group of GPU nodes. Both groups scale from zero."""

    nodes: PositiveInt = 4
    """The maximum number of GPU nodes."""
    gpus: PositiveInt = 8
    """GPUs per GPU node."""
    cpu_nodes: NonNegativeInt = 4
    """The maximum number of CPU nodes, which prepare the corpus together with the head."""


class CloudSettings(RayLauncherSettings, AutoscalingSettings):
    """An autoscaling cluster of virtual machines."""

    bucket: Identifier
    """The bucket, without s3:// or gs://, that every node may read and write."""
    ssh_from: SshSourceRange
    """Your public address or range. SSH is closed to all others."""
    spot: bool = False
    """Use spot instances for the GPU nodes."""


RAY_UP_COMMANDS = ("ray up -y {directory}/cluster.yaml", "stillroom submit RECIPE --cluster {directory}/cluster.yaml")


class AwsSettings(CloudSettings):
    """A cluster on EC2."""

    TEMPLATES: ClassVar = ("cluster.yaml", "account.yaml")
    NEXT_COMMANDS: ClassVar = (
        "aws cloudformation deploy --region {region} --stack-name {name} --template-file {directory}/account.yaml"
        " --capabilities CAPABILITY_NAMED_IAM",
        *RAY_UP_COMMANDS,
    )

    zone: str = Field("us-west-2a", pattern=r"^[a-z]{2}-[a-z]+-[0-9][a-z]$")
    """The availability zone. EFA does not cross zones."""
    instance: Identifier = "p4d.24xlarge"
    """The instance type of the GPU nodes."""
    efa: int = Field(4, ge=0, le=32)
    """The number of EFA interfaces of that instance type."""

    @property
    def region(self) -> str:
        """The region that contains `zone`."""
        return self.zone[:-1]

    @model_validator(mode="after")
    def _validate_instance_resources(self) -> Self:
        if "instance" in self.model_fields_set and not {"gpus", "efa"} <= self.model_fields_set:
            raise ValueError("with `instance`, also give its `gpus`, and `efa`, its EFA interfaces (0 for none)")
        return self


class GcpSettings(CloudSettings):
    """A cluster on Compute Engine."""

    TEMPLATES: ClassVar = ("cluster.yaml", "account.sh")
    NEXT_COMMANDS: ClassVar = ("bash {directory}/account.sh", *RAY_UP_COMMANDS)

    project: Identifier
    """The project ID."""
    zone: str = Field("us-central1-a", pattern=r"^[a-z]+-[a-z]+[0-9]+-[a-z]$")
    """The zone."""
    instance: Identifier = "a2-highgpu-8g"
    """The machine type of the GPU nodes. It must be one that includes its GPUs."""
    cpus: PositiveInt = 96
    """The number of vCPUs of that machine type."""

    @property
    def region(self) -> str:
        """The region that contains `zone`."""
        return self.zone.rpartition("-")[0]

    @model_validator(mode="after")
    def _validate_instance_resources(self) -> Self:
        if "instance" in self.model_fields_set and not {"gpus", "cpus"} <= self.model_fields_set:
            raise ValueError("with `instance`, also give its `gpus` and `cpus`")
        return self


class OnPremisesSettings(RayLauncherSettings):
    """A fixed set of hosts that are reachable over SSH."""

    TEMPLATES: ClassVar = ("cluster.yaml",)
    NEXT_COMMANDS: ClassVar = RAY_UP_COMMANDS

    hosts: Annotated[list[IPv4Address], BeforeValidator(_split_commas), Field(min_length=1)]
    """Comma-separated addresses. The first is the head, which also trains."""
    user: Identifier
    """The SSH user on every host."""
    key: PrivateFile
    """That user's SSH key. Ray copies it to the head, so create one for this cluster."""
    venv: str = Field(DEFAULT_VENV, pattern=r"^~?/[a-zA-Z0-9_./-]+$")
    """The virtual environment on every host. It is created if it is missing."""

    @model_validator(mode="after")
    def _validate_unique_hosts(self) -> Self:
        if len(set(self.hosts)) < len(self.hosts):
            raise ValueError("`hosts` names a host twice")
        return self


class KubeRaySettings(AutoscalingSettings):
    """A RayJob on Kubernetes."""

    TEMPLATES: ClassVar = ("rayjob.yaml",)
    NEXT_COMMANDS: ClassVar = (
        "kubectl create configmap {name}-recipe --from-file=recipe.yaml=RECIPE",
        "kubectl apply -f {directory}/rayjob.yaml",
    )

    image: str = Field(pattern=r"^[a-z0-9][a-zA-Z0-9_./:@-]*$")
    """The image that you built with `stillroom cluster docker` and pushed."""
    efa: int = Field(0, ge=0, le=32)
    """EFA interfaces per GPU pod, on EKS."""
    service_account: Annotated[Identifier, AfterValidator(_validate_service_account)] | None = None
    """An existing service account that may read and write your bucket. Default: a new one, named `name`."""
    operator_namespace: Identifier = "default"
    """The namespace of the KubeRay operator. Nothing else outside the job can reach its pods."""


class DockerSettings(ClusterSettings):
    """A training image."""

    TEMPLATES: ClassVar = ("Dockerfile",)
    NEXT_COMMANDS: ClassVar = ("docker build -t {name} {directory}",)

    efa: bool = False
    """Install AWS's EFA libraries and their NCCL plugin."""


CLUSTER_TYPES: dict[str, type[ClusterSettings]] = {
    "aws": AwsSettings,
    "gcp": GcpSettings,
    "onprem": OnPremisesSettings,
    "kuberay": KubeRaySettings,
    "docker": DockerSettings,
}
