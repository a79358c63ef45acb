"""The AWS files, run by Ray's launcher against moto. No test contacts AWS."""

import fnmatch

import boto3
import botocore.client
import botocore.session
import pytest
from botocore.validate import ParamValidator
from cfnlint.api import ManualArgs, lint
from moto import mock_aws
from ray.autoscaler._private.aws import node_provider, utils

from tests.cluster.cluster_files import assert_valid_and_strict, load_yaml
from tests.cluster.launcher import ClusterLauncher

REGION = "us-west-2"


@pytest.fixture
def ec2(monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(node_provider, "TAG_BATCH_DELAY", 0)
    with mock_aws():
        yield boto3.resource("ec2", REGION)
    utils.resource_cache.cache_clear()
    utils.client_cache.cache_clear()


def deploy_stack(directory):
    boto3.client("cloudformation", REGION).create_stack(
        StackName="team", TemplateBody=(directory / "account.yaml").read_text(), Capabilities=["CAPABILITY_NAMED_IAM"]
    )


def record_api_calls(monkeypatch):
    """Return a list that receives (IAM action, parameters) for each later AWS API call."""
    calls, make_api_call = [], botocore.client.BaseClient._make_api_call

    def record_call(client, operation, parameters):
        calls.append((f"{client.meta.service_model.service_name}:{operation}", parameters))
        return make_api_call(client, operation, parameters)

    monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", record_call)
    return calls


def get_allowed_actions(role):
    actions = []
    for statement in role["Properties"]["Policies"][0]["PolicyDocument"]["Statement"]:
        actions += statement["Action"] if isinstance(statement["Action"], list) else [statement["Action"]]
    return actions


@pytest.mark.parametrize(
    ("arguments", "efa_count"), [("spot=true secrets=private", 4), ("instance=g5.12xlarge gpus=4 efa=0", 0)]
)
def test_launcher_creates_and_terminates_nodes_in_stack(
    render_cluster, ec2, tmp_path, monkeypatch, arguments, efa_count
):
    directory = render_cluster(f"aws name=team {arguments}")
    launcher = ClusterLauncher(tmp_path, monkeypatch)
    deploy_stack(directory)
    group_count = len(list(ec2.security_groups.all()))

    ssh_commands = launcher.start_cluster(directory / "cluster.yaml")
    [head] = ec2.instances.all()
    assert all(f"ubuntu@{head.public_ip_address} " in command for command in ssh_commands)
    assert "ray start --head" in ssh_commands[-1]
    assert head.iam_instance_profile["Arn"].endswith("/team-head")
    assert len(list(ec2.security_groups.all())) == group_count, "Ray created its default security group"

    calls = record_api_calls(monkeypatch)
    workers = {}
    for node_type in ("cpu", "gpu"):
        workers[node_type] = launcher.start_worker(node_type)
    running = {instance.id: instance for instance in ec2.instances.all()}
    launcher.head_provider.terminate_nodes([workers["cpu"][0]])
    head_calls = list(calls)

    allowed_actions = get_allowed_actions(load_yaml(directory / "account.yaml")["Resources"]["HeadRole"])
    for action, _ in head_calls:
        assert any(fnmatch.fnmatch(action, pattern) for pattern in allowed_actions), action
    for node_id, ssh_commands in workers.values():
        worker = running[node_id]
        assert worker.public_ip_address is None
        assert worker.iam_instance_profile["Arn"].endswith("/team-worker")
        assert "ray start --address" in ssh_commands[-1] and "ubuntu@10.42." in ssh_commands[-1]
    cpu_request, gpu_request = (parameters for action, parameters in head_calls if action == "ec2:RunInstances")
    for interface in cpu_request["NetworkInterfaces"] + gpu_request["NetworkInterfaces"]:
        assert not interface.get("AssociatePublicIpAddress")
        assert not ec2.Subnet(interface["SubnetId"]).map_public_ip_on_launch
        [group_id] = interface["Groups"]
        rules = ec2.SecurityGroup(group_id).ip_permissions
        assert [source["CidrIp"] for rule in rules for source in rule["IpRanges"]] == ["203.0.113.7/32"]
    interface_types = [interface.get("InterfaceType", "") for interface in gpu_request["NetworkInterfaces"]]
    assert sum(name.startswith("efa") for name in interface_types) == efa_count
    assert ("InstanceMarketOptions" in gpu_request) == ("spot" in arguments)
    assert "InstanceMarketOptions" not in cpu_request
    assert ec2.Instance(workers["cpu"][0]).state["Name"] == "terminated"

    [stop_command] = launcher.stop_cluster(directory / "cluster.yaml")
    assert f"ubuntu@{head.public_ip_address} " in stop_command
    assert {instance.state["Name"] for instance in ec2.instances.all()} == {"terminated"}


def test_node_configs_match_ec2_request_schema(render_cluster):
    node_types = load_yaml(render_cluster("aws spot=true") / "cluster.yaml")["available_node_types"]
    request = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape

    def find_errors(node_config):
        return ParamValidator().validate(node_config | {"MinCount": 1, "MaxCount": 1}, request).generate_report()

    for node_type in node_types.values():
        assert_valid_and_strict(find_errors, node_type["node_config"])
        assert node_type["node_config"]["InstanceType"] in request.members["InstanceType"].enum


def test_account_file_passes_cfn_lint_and_gives_both_roles_bucket_access(render_cluster):
    path = render_cluster("aws") / "account.yaml"
    config = ManualArgs(regions=[REGION])
    assert lint(path.read_text(), config=config) == []
    assert lint(path.read_text().replace("NetworkCardIndex", "NetworkCard"), config=config)
    resources = load_yaml(path)["Resources"]
    for role in ("HeadRole", "WorkerRole"):
        assert resources[role]["Properties"]["ManagedPolicyArns"] == [{"Ref": "BucketAccess"}]
