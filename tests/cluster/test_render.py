"""Settings, and the parts of the rendered files that all cluster types share."""

import copy
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.scripts.scripts import cli as ray_cli

from stillroom.cluster.render import write_cluster_files
from stillroom.cluster.settings import CLUSTER_TYPES
from stillroom.common.errors import UserError
from tests.cluster.cluster_files import REQUIRED_ASSIGNMENTS, load_yaml, write_stub_programs

CHECKOUT = Path(__file__).parents[2]
RAY_UP_CASES = ["aws", "aws spot=true secrets=private", "gcp", "gcp spot=true", "onprem", "onprem hosts=192.0.2.1"]


def list_commands(config):
    return [command for key, commands in config.items() if key.endswith("_commands") for command in commands]


@pytest.mark.parametrize("arguments", RAY_UP_CASES)
def test_ray_accepts_cluster_file_and_adds_no_default_command(render_cluster, arguments):
    config = load_yaml(render_cluster(arguments) / "cluster.yaml")
    prepared = prepare_config(copy.deepcopy(config))
    validate_config(prepared)
    assert set(list_commands(prepared)) <= set(list_commands(config))
    # Ray's schema does not reject unknown keys in `provider`, and omits one that its node updater reads.
    schema = json.loads((resources.files("ray.autoscaler") / "ray-schema.json").read_text())
    assert set(config["provider"]) <= {*schema["properties"]["provider"]["properties"], "use_external_head_ip"}


@pytest.mark.parametrize("arguments", RAY_UP_CASES)
def test_commands_are_valid_bash_with_valid_ray_options(render_cluster, arguments):
    commands = list_commands(load_yaml(render_cluster(arguments) / "cluster.yaml"))
    subprocess.run(["bash", "-n"], input="\n".join(commands), text=True, check=True)
    assert not any("\n" in command for command in commands)
    calls = re.findall(r"ray (start|drain-node) ([^;&'\n]*)", "\n".join(commands))
    assert len(calls) == (3 if "spot" in arguments else 2)
    for name, options in calls:
        ray_cli.commands[name].make_context(name, shlex.split(options))


@pytest.mark.parametrize("arguments", RAY_UP_CASES)
def test_cluster_file_requires_token_and_contains_no_secret(render_cluster, arguments):
    path = render_cluster(arguments) / "cluster.yaml"
    config = load_yaml(path)
    assert config["auth_mode"] == "token"
    [start_command] = [command for command in config["head_start_ray_commands"] if "ray start" in command]
    assert "--dashboard-host=127.0.0.1" in start_command
    assert "0.0.0.0" not in path.read_text() and "very_secret" not in path.read_text()


@pytest.mark.parametrize("cluster_type", ["aws", "gcp"])
def test_cpu_and_gpu_groups_are_bounded_separately(render_cluster, cluster_type):
    config = load_yaml(render_cluster(f"{cluster_type} nodes=3 cpu_nodes=2") / "cluster.yaml")
    node_types = config["available_node_types"]
    assert (node_types["cpu"]["max_workers"], node_types["gpu"]["max_workers"], config["max_workers"]) == (2, 3, 5)


@pytest.mark.parametrize("cluster_type", ["aws", "gcp"])
def test_spot_node_drains_after_preemption_notice(render_cluster, tmp_path, cluster_type):
    command = load_yaml(render_cluster(f"{cluster_type} spot=true") / "cluster.yaml")["worker_start_ray_commands"][-1]
    programs = tmp_path / ".stillroom/venv/bin"
    stubs = {
        "setsid": 'shift; exec "$@"',
        "curl": "test -e ~/notice && echo TRUE",
        "sleep": "echo slept >> ~/events; : > ~/notice",
        "ray": 'echo "$1 $2" >> ~/events',
        "tail": "echo 0::/user.slice/user-1000.slice/session-7.scope",
        "sudo": 'printf "%s\\n" "$@" > ~/systemd-run',
    }
    write_stub_programs(programs, stubs)
    for name in ("bash", "grep", "basename"):
        (programs / name).symlink_to(shutil.which(name))
    # `programs` is the entire PATH, so the real curl cannot run.
    environment = {"PATH": str(programs), "HOME": str(tmp_path), "RAY_HEAD_IP": "head"}
    subprocess.run(["bash", "--norc", "-c", command], env=environment, check=True, timeout=30)
    events = (tmp_path / "events").read_text().splitlines()
    assert events[:3] == ["start --address=head:6379", "slept", "drain-node --address=head:6379"]
    if cluster_type == "gcp":
        unit = (tmp_path / "systemd-run").read_text()
        assert {"session-7.scope", "network-online.target"} <= set(re.search("=After=(.*)", unit)[1].split())
        drain_seconds = int(re.search(r"--deadline-remaining-seconds=(\d+)", command)[1])
        assert drain_seconds < int(re.search(r"=ExecStop=/bin/sleep (\d+)", unit)[1]) < 30


@pytest.fixture
def set_up_python(render_cluster, tmp_path):
    """A function that runs the Python setup of an on-premises host. A stub uv links to `sys.prefix`."""

    def set_up_python(arguments=""):
        commands = load_yaml(render_cluster(f"onprem {arguments}") / "cluster.yaml")["setup_commands"][:3]
        uv = f'echo "$*" >> ~/uv.log; for target; do :; done; rm -rf "$target"; ln -s {sys.prefix} "$target"'
        write_stub_programs(tmp_path / ".stillroom/uv/bin", {"python3": "", "pip": "", "uv": uv})
        environment = {"HOME": str(tmp_path), "PATH": f"{tmp_path}/.stillroom/uv/bin:{os.defpath}"}
        script = "\n".join(f"({command}) || exit" for command in commands)
        return subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)

    return set_up_python


def test_setup_replaces_default_venv_with_submitter_python_version(set_up_python, tmp_path):
    write_stub_programs(tmp_path / ".stillroom/venv/bin", {"python": "echo Python 3.11.2"})
    assert set_up_python().returncode == 0
    assert f"--python {platform.python_version()} --clear --managed-python" in (tmp_path / "uv.log").read_text()


@pytest.mark.parametrize(
    ("version", "message"), [("3.11.2", "needs Python 3.14. Remove it"), ("3.14.0", "Install python3.14-dev")]
)
def test_setup_reports_unsuitable_custom_venv_and_keeps_it(set_up_python, tmp_path, version, message):
    write_stub_programs(tmp_path / "custom/bin", {"python": f"echo Python {version}"})
    result = set_up_python("venv=~/custom")
    assert result.returncode == 1 and message in result.stdout
    assert not (tmp_path / "uv.log").exists()


@pytest.mark.parametrize("efa", [False, True])
def test_image_has_submitter_python_driver_path_and_all_code(render_cluster, efa):
    directory = render_cluster(f"docker efa={efa}")
    dockerfile = (directory / "Dockerfile").read_text().replace("\\\n", "")
    commands = re.findall(r"^RUN (.*)", dockerfile, re.MULTILINE)
    subprocess.run(["sh", "-n"], input="\n".join(commands), text=True, check=True)
    assert f"--python {platform.python_version()} " in commands[-2]
    assert "'torch==" in commands[-1] and not re.search(r"\+cpu|stillroom|editables", commands[-1])
    [library_path] = re.findall(r"LD_LIBRARY_PATH=(\S+)", dockerfile)
    assert "/usr/local/nvidia/lib64" in library_path.split(":") and ("efa" in library_path) == efa
    assert [path.name for path in (directory / "code").iterdir()] == ["stillroom"]
    for name in ("pretrain/corpus/pipeline.py", "distill/losses.py", "cluster/templates/ray_up.yaml.j2"):
        path = directory / "code/stillroom" / name
        assert path.resolve() == path and path.read_bytes() == (CHECKOUT / name).read_bytes()


@pytest.mark.parametrize("cluster_type", CLUSTER_TYPES)
def test_ray_version_matches_constraints(render_cluster, cluster_type):
    [pinned] = re.findall(r"^ray==(\S+)", (CHECKOUT / "constraints.txt").read_text(), re.MULTILINE)
    text = "".join(path.read_text() for path in render_cluster(cluster_type).iterdir() if path.is_file())
    assert re.findall(r"""(?:'ray\[[\w,]+\]==|rayVersion: ")([\d.]+)""", text) == [pinned]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("aws ssh_from=0.0.0.0/0", "opens SSH to the internet"),
        ("gcp ssh_from=128.0.0.0/1", "opens SSH to the internet"),
        ("aws bucket=s3://text", "bucket: "),
        ("aws instance=g5.12xlarge", "also give its `gpus`, and `efa`"),
        ("gcp instance=g2-standard-48", "also give its `gpus`"),
        ("aws sopt=true", "(?s)sopt: .*spot +Use spot"),
        ("aws cpu_nodes=-1", "cpu_nodes: "),
        ("kuberay service_account=default", "patch all pods"),
        ("onprem hosts=192.0.2.1,192.0.2.1", "twice"),
        ("onprem key=missing", "missing is not a file"),
    ],
)
def test_invalid_setting_is_reported_and_nothing_is_written(render_cluster, arguments, message):
    with pytest.raises(UserError, match=message):
        render_cluster(arguments)
    assert not list(Path().glob("stillroom-*"))


def test_world_readable_secrets_file_is_rejected(render_cluster):
    Path("private").chmod(0o644)
    with pytest.raises(UserError, match="chmod 600"):
        render_cluster("aws secrets=private")


def test_existing_cluster_file_is_not_overwritten(render_cluster):
    original = (render_cluster("aws") / "cluster.yaml").read_text()
    with pytest.raises(UserError, match="already exists"):
        render_cluster("aws name=other")
    assert Path("stillroom-aws/cluster.yaml").read_text() == original


@given(st.sampled_from([name for name in CLUSTER_TYPES if name != "onprem"]), st.data(), st.sampled_from(" \n\"'$;`#{"))
def test_value_with_shell_or_yaml_syntax_is_rejected(tmp_path_factory, cluster_type, data, character):
    key = data.draw(st.sampled_from(list(CLUSTER_TYPES[cluster_type].model_fields)))
    assignments = [*REQUIRED_ASSIGNMENTS[cluster_type], f"{key}=a{character}b"]
    with pytest.raises(UserError, match=f"^{key}: "):
        write_cluster_files(cluster_type, assignments, tmp_path_factory.mktemp("files"))
