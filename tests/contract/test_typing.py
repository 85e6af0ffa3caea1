"""A type checker follows an endpoint's signature through `spawn` and the adverbs."""

import re
import subprocess
import sys
from pathlib import Path

import monarch

SAMPLE = """
from monarch.actor import *

class Counter(Actor):
    @endpoint
    def add(self, amount: int) -> int:
        return amount

    @endpoint(instrument=False)
    async def label(self) -> str:
        return ""

    @concurrent_endpoint
    async def ratio(self) -> float:
        return 0.5

    @endpoint(explicit_response_port=True)
    def later(self, port: Port[bytes], size: int) -> None:
        port.send("text")  # error: call-overload

@returns_future
async def lazy(n: int) -> str:
    return ""

async def main() -> None:
    counters = this_host().spawn_procs({"gpus": 2}).spawn("counters", Counter)
    reveal_type(counters.add.call(1))  # Future[ValueMesh[int]]
    reveal_type(counters.add.call(1).get().item(gpus=0))  # int
    reveal_type(await counters.slice(gpus=0).label.call_one())  # str
    reveal_type(counters.ratio.choose())  # Future[float]
    reveal_type(counters.later.call_one(3))  # Future[bytes]
    reveal_type([future.get() for future in counters.add.stream(1)])  # list[int]
    reveal_type([value async for value in counters.label.stream()])  # list[str]
    reveal_type(Channel[int].open())  # tuple[Port[int], PortReceiver[int]]
    reveal_type(Accumulator(counters.add, 0.0, lambda a, b: a + b).accumulate(1))  # Future[float]
    reveal_type(await get_or_spawn_controller("one", Counter))  # Counter
    reveal_type(await (await proc_mesh(gpus=1)).spawn("old", Counter))  # Counter
    reveal_type(lazy(1))  # Future[str]
    counters.add.call("one")  # error: arg-type
    counters.add.broadcast()  # error: call-arg
    counters.subtract.call(1)  # error: attr-defined
"""


def test_mypy_reveals_types_and_rejects_bad_calls(tmp_path, pytestconfig):
    (tmp_path / "mypy.ini").write_text(f"""
[mypy]
mypy_path = {Path(monarch.__file__).parents[1]}
follow_imports = silent
[mypy-torch.*,numpy.*,hypothesis.*,pytest.*,rich.*]
follow_imports = skip
follow_imports_for_stubs = true
""")
    cache = pytestconfig.rootpath / ".mypy_cache" / "sample"  # kept between runs
    command = [sys.executable, "-m", "mypy", "--cache-dir", cache, "-c", SAMPLE]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    found = {}
    for line, kind in re.findall(r'<string>:(\d+): note: Revealed type is "(.*)"', done.stdout):
        found[int(line)] = re.sub(r"\w+\.", "", kind)
    for line, code in re.findall(r"<string>:(\d+): error: .*\[(.*)\]", done.stdout):
        found[int(line)] = f"error: {code}"
    lines = enumerate(SAMPLE.splitlines(), 1)
    expected = {number: line.partition("  # ")[2] for number, line in lines if "  # " in line}
    assert found == expected, done.stdout + done.stderr
