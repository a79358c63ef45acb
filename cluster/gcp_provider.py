"""The node provider that `ray up` loads, by its class path, for a GCP cluster file."""

import copy
import os
from functools import partial
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
)

from stillroom.common.ray_internals import get_gcp_node_provider_class


class ScopedGcpNodeProvider(get_gcp_node_provider_class()):  # type: ignore[misc]
    """Ray's GCP provider, with a bootstrap that changes nothing in the project.

    Ray's bootstrap always grants the head `storage.objectAdmin` and `compute.admin` on the whole project. Here,
    account.sh has already created service accounts that are limited to the bucket and the cluster.
    """

    @staticmethod
    def bootstrap_config(cluster_config: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of `cluster_config` in which every node accepts the cluster's SSH key."""
        config = copy.deepcopy(cluster_config)
        key_path = Path(config["auth"]["ssh_private_key"]).expanduser()
        user = config["auth"]["ssh_user"]
        ssh_keys = {"key": "ssh-keys", "value": f"{user}:{_get_or_create_public_key(key_path)} {user}"}
        for node_type in config["available_node_types"].values():
            node_type["node_config"].setdefault("metadata", {}).setdefault("items", []).append(dict(ssh_keys))
        config["auth"]["ssh_private_key"] = str(key_path)
        # The head receives this config and never bootstraps it. It uses Ray's provider, as it has no Stillroom.
        config["provider"]["type"] = "gcp"
        del config["provider"]["module"]
        return config


def _get_or_create_public_key(private_key_path: Path) -> str:
    if not private_key_path.exists():
        private_key_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(private_key_path, "xb", opener=partial(os.open, mode=0o600)) as file:
            file.write(Ed25519PrivateKey.generate().private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    private_key = load_ssh_private_key(private_key_path.read_bytes(), password=None)
    return private_key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
