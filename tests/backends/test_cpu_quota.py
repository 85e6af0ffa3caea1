"""Default thread counts heed a container's CPU quota."""

import os

import pytest

from monarch.backends.system import cgroups, processes

V2 = "30 25 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "36 27 0:32 / /sys/fs/cgroup rw - tmpfs tmpfs rw,mode=755\n"
    "37 36 0:33 {} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "39 36 0:35 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)


def quota(root, groups, mounts, files):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return cgroups.cpu_quota(root)


@pytest.mark.parametrize(
    ("own", "top", "limits", "cpus"),
    [
        ("/", "/", {".": 400_000}, 4),
        ("/", "/", {".": 250_000}, 3),
        ("/", "/", {".": 10_000}, 1),
        ("/", "/", {".": None}, None),
        ("/pod/box", "/", {"pod": 800_000, "pod/box": 200_000}, 2),
        ("/pod/box", "/", {"pod": 300_000, "pod/box": 800_000}, 3),
        ("/pod/box", "/", {"pod": 300_000, "pod/box": None}, 3),
        ("/pod/box", "/", {"pod/other": 100_000, "pod/box/inner": 100_000}, None),
        ("/pod/a:b", "/", {"pod/a:b": 200_000}, 2),
        ("/docker/1f/job", "/docker/1f", {".": 600_000, "job": 500_000}, 5),
        ("/elsewhere", "/docker/1f", {".": 600_000}, None),
        ("/../outside", "/", {".": 600_000}, None),
    ],
)
@pytest.mark.parametrize("version", [1, 2])
def test_the_tightest_quota_on_the_way_to_the_root_holds(tmp_path, version, own, top, limits, cpus):
    if version == 2:
        files = {f"{path}/cpu.max": f"{us or 'max'} 100000" for path, us in limits.items()}
        assert quota(tmp_path, f"0::{own}", V2.format(top), files) == cpus
    else:
        files = {f"cpu,cpuacct/{path}/cpu.cfs_quota_us": us or -1 for path, us in limits.items()}
        files |= {f"cpu,cpuacct/{path}/cpu.cfs_period_us": 100_000 for path in limits}
        groups = f"3:cpuset:/other\n2:cpu,cpuacct:{own}\n0::/"
        assert quota(tmp_path, groups, V1.format(top), files) == cpus


@pytest.mark.parametrize("text", ["", "100000", "100000 0", "a b", "1 2 3"])
def test_a_file_that_makes_no_sense_is_no_quota(tmp_path, text):
    assert quota(tmp_path, "?\n0::/", f"?\n{V2.format('/')}", {"cpu.max": text}) is None


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert cgroups.cpu_quota(tmp_path) is None


@pytest.mark.parametrize(("allowed", "cpus"), [(None, 64), (4, 4), (100, 64)])
def test_the_cpu_count_is_the_lesser_of_quota_and_affinity(monkeypatch, allowed, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: allowed)
    assert processes.cpu_count() == cpus
