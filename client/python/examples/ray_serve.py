"""One address for several GPUs: Ray Serve, with a replica of the frontend for each daemon.

    pip install '.[serve]' 'ray[serve]'
    python ray_serve.py MODEL ipc:///run/decoded/0/decoded.sock ipc:///run/decoded/1/decoded.sock

Ray takes a replica out when its daemon is away, and keeps trying to start it again.
"""

import argparse

from ray import serve
from starlette.applications import Starlette

import decoded
from decoded import frontend


class Frontend:
    def __init__(self, model: str, urls: list[str]) -> None:
        url = urls[serve.get_replica_context().rank.rank]  # a new replica gets the old one's rank
        self.models = frontend.open_models([model], lambda: decoded.connect(url, reconnect=2))

    def __serve_build_asgi_app__(self) -> Starlette:
        return frontend.create_app(self.models)

    async def check_health(self) -> None:
        await self.models[0].check()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="as for `python -m decoded serve`")
    parser.add_argument("urls", nargs="+", help="of the daemons")
    parser.add_argument("--port", type=int, default=8000)
    given = parser.parse_args()
    replicas = serve.deployment(
        serve.ingress()(Frontend),
        num_replicas=len(given.urls),
        max_ongoing_requests=256,  # the daemon does the batching
        health_check_period_s=1,
        ray_actor_options={"num_cpus": 0},
    )
    serve.start(http_options={"host": "127.0.0.1", "port": given.port})
    serve.run(replicas.bind(given.model, given.urls), blocking=True)


if __name__ == "__main__":
    main()
