"""Hosts made of Linux namespaces. Each has a separate network stack, process table, home, /tmp and /dev/shm."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).parents[1]
SSHD = "/usr/sbin/sshd"
HOME = "/tmp/home"

# $1 is the host's /tmp, $2 its hostname, $3 the virtual environment, $4 the checkout and $5 its index.
# Only host 0 sees the checkout's files. $3 and $4 are mounted after /tmp, because they may be inside it.
BOOT_SCRIPT = f"""set -e
cd "$1"
mkdir venv checkout
mount --bind -o ro "$3" venv
if [ "$5" = 0 ]; then mount --bind -o ro "$4" checkout; fi
mount --rbind "$1" /tmp
mkdir -p "$4"
mount --bind /tmp/checkout "$4"
mkdir -p "$3"
mount --bind -o ro /tmp/venv "$3"
mount -t tmpfs none /dev/shm
for name in passwd hosts; do mount --bind /tmp/$name /etc/$name; done
mount -t tmpfs none /run
mkdir /run/sshd
hostname "$2"
touch /tmp/booted
exec {SSHD} -D -e -f /dev/null -h /tmp/host_key -o StrictModes=no -o PasswordAuthentication=no
"""


def get_skip_reason() -> str | None:
    """Return why this machine cannot create the hosts, or None if it can."""
    missing = [name for name in (SSHD, "ssh", "ip", "rsync", "unshare", "nsenter") if not shutil.which(name)]
    if missing:
        return f"needs {', '.join(missing)}"
    if os.geteuid() or subprocess.run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"]).returncode:
        return "needs root, to create namespaces"
    return None


@dataclass(frozen=True)
class NamespaceHost:
    """A running host."""

    address: str
    tmp_directory: Path
    """The directory that the host mounts at /tmp."""
    init_pid: int

    @property
    def home(self) -> Path:
        """The host's home directory, as seen from outside."""
        return self.tmp_directory / "home"

    @property
    def network_prefix(self) -> list[str]:
        """The arguments that make a command run in this host's network namespace."""
        return ["nsenter", f"--target={self.init_pid}", "--net"]

    def run_script(self, script: str, expected_status: int = 0, timeout: int = 900) -> str:
        """Run the bash `script` in the host's home for at most `timeout` seconds, and return its output."""
        command = [*self.network_prefix, "--mount", "--pid", "--uts", "--ipc", "bash", "-ec", f"cd; {script}"]
        environment = {"HOME": HOME, "PATH": f"{sys.prefix}/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
        # A file, because a persistent SSH connection would keep a pipe open.
        with (self.tmp_directory / "output").open("w+", errors="replace") as output:
            result = subprocess.run(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=timeout
            )
            output.seek(0)
            text = output.read()
        assert result.returncode == expected_status, text
        return text


@contextmanager
def create_host_network(directory: Path, host_count: int) -> Iterator[list[NamespaceHost]]:
    """Yield a client that has the checkout and the SSH key ~/key, followed by `host_count` hosts that have neither.

    They share a bridge with no external route, and keep their files under `directory`.
    """
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / "key"], check=True)
    with ExitStack() as stack:
        client, *hosts = (stack.enter_context(_start_host(directory, index)) for index in range(host_count + 1))
        shutil.copy(directory / "key", client.home)
        _run_ip_commands(
            client, "link add lan type bridge", f"address add {client.address}/24 dev lan", "link set lan up"
        )
        for index, host in enumerate(hosts):
            add_veth_pair = f"link add port{index} type veth peer name lan netns {host.init_pid}"
            _run_ip_commands(client, add_veth_pair, f"link set port{index} master lan up")
            _run_ip_commands(host, f"address add {host.address}/24 dev lan", "link set lan up")
        yield [client, *hosts]


def _run_ip_commands(host: NamespaceHost, *commands: str) -> None:
    subprocess.run([*host.network_prefix, "ip", "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)


@contextmanager
def _start_host(directory: Path, index: int) -> Iterator[NamespaceHost]:
    hostname = f"host{index}"
    tmp_directory = directory / hostname
    (tmp_directory / "home/.ssh").mkdir(parents=True)
    shutil.copy(directory / "key.pub", tmp_directory / "home/.ssh/authorized_keys")
    shutil.copy(directory / "key", tmp_directory / "host_key")
    users = f"root:*:0:0::{HOME}:/bin/bash\nsshd:*:100:65534::/run/sshd:/usr/sbin/nologin\n"
    (tmp_directory / "passwd").write_text(users)
    # As on Debian, the hostname resolves to loopback, which makes Gloo select the wrong interface.
    (tmp_directory / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {hostname}\n")
    unshare = ["unshare", "--net", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with (tmp_directory / "sshd.log").open("w") as log:
        arguments = [tmp_directory, hostname, sys.prefix, CHECKOUT, str(index)]
        process = subprocess.Popen([*unshare, "sh", "-c", BOOT_SCRIPT, "boot", *arguments], stdout=log, stderr=log)
    try:
        while not (tmp_directory / "booted").exists():
            assert process.poll() is None, (tmp_directory / "sshd.log").read_text()
            time.sleep(0.05)
        [init_process] = psutil.Process(process.pid).children()
        host = NamespaceHost(f"10.213.0.{index + 1}", tmp_directory, init_process.pid)
        _run_ip_commands(host, "link set lo up")
        # `ray up` runs `ray stop`, which kills every Ray process that it can see, so the PID namespace must be private.
        assert host.run_script("cat /proc/1/comm").strip() in ("sshd", "sh")
        yield host
    finally:
        process.kill()  # --kill-child ends every process on the host
        process.wait()
