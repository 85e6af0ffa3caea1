"""A notebook, in a real kernel."""

import os
import sys

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec
from lifecycle.actors import PATIENCE_S
from lifecycle.support import descendants, running, until

DEFINE = """
import time
from monarch.actor import *

class Greeter(Actor):
    @endpoint
    def greet(self):
        print("printed")
        return "{word}"

    @endpoint
    def doze(self):
        time.sleep(1000)  # in a cell

greeters = procs.spawn("greeters", Greeter)
"""

# ipykernel acts on an interrupt during any `await` only when its loop next turns.
KEEP_THE_LOOP_TURNING = """
import asyncio

async def tick():
    while True:
        await asyncio.sleep(0.05)

ticking = asyncio.create_task(tick())
"""


class Notebook:
    def __init__(self, folder):
        self.kernel = KernelManager(
            connection_file=str(folder / "kernel.json"),
            transport="ipc",  # a port that it picked could be taken before the kernel binds it
            ip=str(folder / "k"),
        )
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.kernel._kernel_spec = KernelSpec(argv=argv, language="python")
        # Under pytest, ipykernel would treat the descriptors of its output differently.
        self.kernel.start_kernel(env={k: v for k, v in os.environ.items() if "PYTEST" not in k})
        self.client = self.kernel.client()
        self.client.start_channels()
        self.client.wait_for_ready(2 * PATIENCE_S)
        self.printed = ""

    def run(self, code, interrupt_at=None):
        """The cell's value as the notebook shows it, or the name of its error."""
        shown = []

        def on_output(message):
            content = message["content"]
            if message["msg_type"] == "execute_result":
                shown.append(content["data"]["text/plain"])
            elif message["msg_type"] == "stream":
                self.printed += content["text"]
                if interrupt_at and interrupt_at in content["text"]:
                    self.kernel.interrupt_kernel()

        reply = self.client.execute_interactive(
            code, timeout=PATIENCE_S, output_hook=on_output, stop_on_error=False
        )
        return reply["content"].get("ename") or "".join(shown)


@pytest.fixture
def notebook(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("kernel"))
    yield notebook
    notebook.client.stop_channels()
    notebook.kernel.shutdown_kernel(now=True)


def test_a_notebook_from_its_first_cell_to_a_restart(notebook):
    run = notebook.run
    assert run("from monarch.actor import *\nprocs = await proc_mesh(gpus=2)\nprocs") == (
        "<ProcMesh procs {hosts: 1, gpus: 2}>"
    )
    assert run("await procs.logging_option(stream_to_client=True)") == ""
    for word in ("first", "edited"):
        assert run(DEFINE.format(word=word)) == ""
        assert run("await greeters.greet.call()").endswith(f"'gpus': 1/2}}: '{word}'")
    until(lambda: run("time.sleep(0.1)") or " procs 1] printed" in notebook.printed)

    assert run("dozing = greeters.slice(gpus=1).doze.call()") == ""
    announce = "print('waiting', flush=True)\n"
    assert run(announce + "dozing.get()", "waiting") == "KeyboardInterrupt"
    assert run(KEEP_THE_LOOP_TURNING) == ""
    assert run(announce + "await dozing", "waiting") == "CancelledError"
    assert run("await greeters.slice(gpus=0).greet.call_one()") == "'edited'"
    assert "time.sleep(1000)  # in a cell" in run("await greeters.status(True, timeout=20)")

    processes = descendants(notebook.kernel.provisioner.pid)
    assert len(processes) >= 4  # an agent, a template and the procs
    notebook.kernel.restart_kernel()
    until(lambda: not any(map(running, processes)))
