"""Runs Ray's cluster launcher and the head's node provider in this process, against a mocked cloud API.

`ssh` and `rsync` are stubs that record their arguments, and no socket can be opened.
"""

import shutil
import socket
import tempfile

from ray._raylet import AuthenticationTokenLoader
from ray.autoscaler import sdk
from ray.autoscaler._private import commands, providers
from ray.autoscaler.tags import STATUS_UP_TO_DATE, TAG_RAY_NODE_STATUS, TAG_RAY_USER_NODE_TYPE
from ray.autoscaler.v2.instance_manager.config import FileConfigReader
from ray.autoscaler.v2.instance_manager.node_provider import NodeProviderAdapter
from ray.autoscaler.v2.instance_manager.ray_installer import RayInstaller
from ray.core.generated.instance_manager_pb2 import Instance

from tests.cluster.cluster_files import write_stub_programs

# The last two arguments are SOURCE and USER@HOST:TARGET. Only files for the home directory are copied.
RSYNC_STUB = """for argument; do source=$target; target=$argument; done
name=${target#*:}; name=${name#\\~/}
mkdir -p "$(dirname "$NODE_HOME/$name")" && cp "$source" "$NODE_HOME/$name"
"""


class ClusterLauncher:
    """Plays first the user's machine, and then the head, which has only the files that `ray up` copied to it."""

    def __init__(self, directory, monkeypatch):
        self._directory, self._monkeypatch = directory, monkeypatch
        self._ssh_log = directory / "ssh.log"
        self.user_home, self.head_home = directory / "user", directory / "head"
        programs = directory / "bin"
        write_stub_programs(programs, {"ssh": f'printf "%s\\n" "$*" >> {self._ssh_log}', "rsync": RSYNC_STUB})
        for name in ("mkdir", "dirname", "cp"):
            (programs / name).symlink_to(shutil.which(name))
        monkeypatch.setenv("PATH", str(programs))
        monkeypatch.setattr(socket.socket, "connect", _refuse_network)
        monkeypatch.setattr(socket, "getaddrinfo", _refuse_network)
        monkeypatch.setattr(tempfile, "tempdir", str(directory))  # Ray caches the bootstrapped config there
        monkeypatch.setattr(commands, "POLL_INTERVAL", 0)
        monkeypatch.setattr(providers, "_provider_instances", {})
        self._switch_home(self.user_home, self.head_home)

    def start_cluster(self, cluster_file):
        """Run `ray up`, and return the SSH command lines that it ran."""
        try:
            sdk.create_or_update_cluster(str(cluster_file))
        finally:
            AuthenticationTokenLoader.instance().reset_cache()  # later tests must not inherit this cluster's token
        return self._pop_ssh_commands()

    def start_worker(self, node_type):
        """Create and set up a node as the head's autoscaler does. Return its ID and the SSH command lines."""
        self._switch_home(self.head_home, self._directory / "worker")
        config_reader = FileConfigReader(str(self.head_home / "ray_bootstrap_config.yaml"), skip_content_hash=False)
        config = config_reader.get_cached_autoscaling_config()
        assert config.get_provider_config()["type"] != "external", "the head cannot import Stillroom"
        self.head_provider = providers._get_node_provider(
            config.get_provider_config(), config.get_config("cluster_name")
        )
        adapter = NodeProviderAdapter(self.head_provider, config_reader)
        adapter._launch_nodes_by_type(node_type, 1, "request")
        for error in adapter.poll_errors():
            raise error
        [node_id] = self.head_provider.non_terminated_nodes({TAG_RAY_USER_NODE_TYPE: node_type})
        instance = Instance(instance_type=node_type, cloud_instance_id=node_id)
        try:
            RayInstaller(self.head_provider, config).install_ray(instance, head_node_ip="10.42.0.2")
        except Exception as error:
            # On GCP the installer reads a cached status. The autoscaler ignores this error for a node that has joined.
            if "unexpected status: setting-up" not in str(error):
                raise
        assert node_id in self.head_provider.non_terminated_nodes({TAG_RAY_NODE_STATUS: STATUS_UP_TO_DATE})
        return node_id, self._pop_ssh_commands()

    def stop_cluster(self, cluster_file):
        """Run `ray down`, and return the SSH command lines that it ran."""
        self._switch_home(self.user_home, self.head_home)
        sdk.teardown_cluster(str(cluster_file))
        return self._pop_ssh_commands()

    def _switch_home(self, home, remote_home):
        home.mkdir(exist_ok=True)
        self._monkeypatch.setenv("HOME", str(home))
        self._monkeypatch.setenv("NODE_HOME", str(remote_home))

    def _pop_ssh_commands(self):
        lines = self._ssh_log.read_text().splitlines()
        self._ssh_log.unlink()
        return lines


def _refuse_network(*arguments, **options):
    raise AssertionError(f"The launcher tried to open a connection: {arguments}")
