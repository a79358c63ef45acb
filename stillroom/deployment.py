"""The server as a Ray Serve application: `serve run stillroom.deployment:build bundle=s3://BUCKET/RUN/export`."""

from typing import Any

from ray import serve

from stillroom.serving.app import create_app, read_api_key
from stillroom.serving.limits import ServerLimits


@serve.ingress()
class ServerReplica:
    """Serves `bundle`. It requires an API key unless `allow_no_api_key` is set."""

    def __init__(self, bundle: str, allow_no_api_key: bool) -> None:
        api_key = read_api_key(is_exposed=True, allow_no_api_key=allow_no_api_key)
        self._app = create_app(bundle, api_key, ServerLimits())

    def __serve_build_asgi_app__(self) -> Any:
        return self._app


def build(arguments: dict[str, Any]) -> Any:
    """Return the application. `arguments` has `bundle`, and optionally `replicas`, `cpus` (each) and `no_api_key`."""
    cpu_count = int(arguments.get("cpus", 1))
    deployment = serve.deployment(
        ServerReplica,
        name="stillroom",
        num_replicas=int(arguments.get("replicas", 1)),
        max_ongoing_requests=2 * ServerLimits().max_concurrent_requests,  # the application's limit applies first
        ray_actor_options={"num_cpus": cpu_count, "runtime_env": {"env_vars": {"STILLROOM_THREADS": str(cpu_count)}}},
        logging_config={"enable_access_log": False},
    )
    allow_no_api_key = str(arguments.get("no_api_key")).lower() == "true"
    return deployment.bind(arguments["bundle"], allow_no_api_key)
