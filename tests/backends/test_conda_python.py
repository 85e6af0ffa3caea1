"""conda's Python is built for old systems, so its `os` lacks some calls of Linux."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import os

from monarch.actor import Actor, endpoint, proc_mesh
from monarch.rdma import RDMABuffer


class Owner(Actor):
    @endpoint
    def lend(self):
        return RDMABuffer(bytearray(b"ab")), hasattr(os, "memfd_create")


buffer, has_call = proc_mesh(gpus=1).spawn("owner", Owner).lend.call_one().get()
buffer.read_into(data := bytearray(2)).get()
print(has_call, buffer.backend, data.decode())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the calls are Linux's")
def test_procs_start_and_transfers_are_one_sided(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nfor name in 'memfd_create', 'pidfd_open':\n    vars(os).pop(name, None)\n"
    )
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True, timeout=100
    )
    assert (done.stdout, done.stderr) == ("False cma ab\n", "")
