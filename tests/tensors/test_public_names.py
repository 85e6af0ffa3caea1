"""Public classes go by their public modules, in reprs and in pickles."""

import pickle
import subprocess
import sys
from pkgutil import resolve_name

import cloudpickle
import pytest

import monarch

OF_MONARCH = "DeviceException DeviceMesh Future OpaqueRef RemoteException RemoteProcessGroup"
PATHS = [
    *(f"monarch.{name}" for name in (*OF_MONARCH.split(), "Stream", "Tensor")),
    "monarch.common.remote.Remote",
    "monarch.gradient.GradGenerator",
    "monarch.gradient.GradientGenerator",
    "monarch.parallel.PipelineParallelism",
    "monarch.simulator.Device",
    "monarch.simulator.Simulator",
]


@pytest.mark.parametrize("path", PATHS)
def test_a_class_is_shown_and_pickled_under_its_public_name(path):
    cls = resolve_name(path)
    assert repr(cls) == f"<class '{path}'>"
    assert cloudpickle.dumps(cls, 5) == pickle.dumps(cls, 5)
    assert pickle.loads(pickle.dumps(cls)) is cls


def test_no_mesh_is_pickled_under_its_public_name():
    assert pickle.dumps(monarch.no_mesh, 0).startswith(b"cmonarch\nno_mesh\n")


def test_a_remote_goes_by_reference_though_nobody_has_imported_its_public_module():
    code = "import cloudpickle, monarch; print(cloudpickle.dumps(monarch.remote(abs)).hex())"
    data = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60)
    assert type(pickle.loads(bytes.fromhex(data))) is resolve_name("monarch.common.remote.Remote")


def test_a_remote_that_the_release_pickled_still_opens():
    old = b"cmonarch.tensor_engine._remote\n"
    data = old + b"Remote\n(" + old + b"_resolve\n(Vbuiltins:abs\ntRVinspect\ntR."
    assert repr(pickle.loads(data)) == "<remote abs>"
