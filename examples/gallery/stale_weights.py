"""A generator that is respawned in the middle of a rollout starts from the weights that it was
first spawned with, and the rollout is retried on those.

With --fixed the current weights are sent again before the retry.
"""

import sys
import time

from monarch.actor import Actor, SupervisionError, endpoint, local_host_mesh, proc_mesh

VERSIONS = 4


class Generator(Actor):
    def __init__(self, version: int) -> None:
        self.version = version

    @endpoint
    def load_weights(self, version: int) -> None:
        self.version = version

    @endpoint
    def roll_out(self) -> int:
        """Returns the version of the weights that made the samples."""
        time.sleep(0.05)
        return self.version


def main(fixed: bool) -> None:
    generators = proc_mesh(hosts=2, gpus=1).spawn("generators", Generator, version=0)
    spares = local_host_mesh(3)
    for version in range(1, VERSIONS + 1):
        loaded = False
        while True:
            try:
                generators = generators.replace_failed(spares).get()
                if not loaded:
                    generators.load_weights.call(version).get()
                    loaded = True
                used = generators.roll_out.call().get().values()
                break
            except SupervisionError:
                print("a generator died; respawning it")
                if fixed:
                    loaded = False
        assert set(used) == {version}, f"rollout {version} used weights of versions {used}"
    print("ok")


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
