"""The file in which a user describes a device."""

import dataclasses
import re

import pytest

from monarch.sim import Simulation
from monarch.simulator import DEVICES, Device


def test_a_file_of_version_1_still_opens(request):
    path = request.config.rootpath / "tests" / "fixtures" / "device_v1.toml"
    rates = (500e12, 40e12, 2e12, 64e9, 200e9, 20e9, 4e-6, 2e-6, 8e-6, 300e12, 25e9, 12e-6)
    assert Device.load(path) == Device("Example", *rates)


def test_a_file_may_change_a_built_in_device_and_come_from_windows(tmp_path):
    path = tmp_path / "ours.toml"
    path.write_bytes(b'\xef\xbb\xbfversion = 1\r\nbase = "h100"\r\nflops = 325e12\r\n')
    halved = {"flops": 325e12, "attention_flops": 200e12}
    assert Device.load(path) == dataclasses.replace(DEVICES["H100"], name="ours", **halved)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('base = "H100"', "must start with the line `version = 1`"),
        ("version = 2", "of version 1, not 2"),
        ('{"version": 1}', "is not TOML"),
        ("version = 1\nflops = 1e12", "lacks flops_32, memory_bandwidth"),
        ('version = 1\nbase = "TPU"', "base must be one of A100"),
        ("version = 1\nmemory_bandwith = 1e12", "did you mean memory_bandwidth?"),
        ("version = 1\nmemory = 80", "memory is in bytes, so 80 cannot be meant"),
        ('version = 1\nmemory = "80 GB"', "memory must be a plain number"),
        ("version = 1\nop_latency = 3", "op_latency is in seconds"),
        ('version = 1\nbase = "H100"\nop_latency = -1e-6', "op_latency must be a number above 0"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    (path := tmp_path / "ours.toml").write_text(text)
    with pytest.raises(ValueError, match=f"ours.toml.*{re.escape(cause)}"):
        Simulation(device=path)
