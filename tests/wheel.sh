#!/usr/bin/env bash
# Installs the package as a stranger would, from a wheel and from a git URL, and uses it each time
# in a new environment, away from the checkout.
set -euo pipefail
unset PYTHONPATH
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

awk '/^```$/ && inside {exit} inside; /^```python$/ {inside = 1}' "$root/README.md" >hello.py
expected="['hello world from 0', 'hello world from 1']"

cat >test_plugin.py <<'PYTHON'
import time

import pytest


@pytest.mark.sim(seeds=2)
def test_time_is_virtual(sim):
    time.sleep(3600)
    assert sim.now == 3600
PYTHON

pip() { env/bin/python -m pip --quiet --disable-pip-version-check "$@"; }

new_environment() {
    "$root/.venv/bin/python" -m venv --clear env
    # Without torch, which none of this may need.
    pip install --constraint "$root/requirements-dev.txt" click cloudpickle greenlet msgpack pytest rich uvloop
}

check() {
    [ "$(env/bin/python hello.py)" = "$expected" ]
    [ "$(env/bin/monarch sim --trace hello.html hello.py)" = "$expected" ]
    grep -q '<html' hello.html
    rm hello.html
    env/bin/monarch sim --telemetry hello.sqlite hello.py >/dev/null
    env/bin/monarch query --history hello.sqlite 'SELECT status FROM actors' | grep -q Stopped
    [ -f env/lib/*/site-packages/monarch/telemetry/dashboard.html ]
    timeout 60 env/bin/pytest --quiet --strict-markers test_plugin.py
}

# A repository of its own, with the files as they are now: the checkout may be shallow, detached or
# a worktree, and its last commit may be behind.
git init --quiet source
git -C "$root" ls-files -z --cached --others --exclude-standard |
    tar -C "$root" --null --ignore-failed-read -T - -c | tar -C source -x
git -C source add --all
git -C source -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit --quiet -m test

new_environment
pip install --no-deps "monarch-mesh @ git+file://localhost$work/source"  # older pips want a host
check

new_environment
pip wheel --no-deps --wheel-dir wheels ./source
rm -rf source
pip install --no-deps wheels/*.whl
check

# With the extras, as the wheel itself names them.
env/bin/python -c '
from importlib.metadata import requires
for line in requires("monarch-mesh"):
    name, _, marker = line.partition(";")
    if "telemetry" in marker or "kubernetes" in marker:
        print(name)' >extras.txt
pip install --no-compile --constraint "$root/requirements-dev.txt" --requirement extras.txt
env/bin/python - <<'PYTHON'
from urllib.request import urlopen

from monarch.actor import this_host
from monarch.job.kubernetes import KubernetesJob
from monarch import telemetry

import kubernetes

job = KubernetesJob("default")
job.add_mesh("gpu", 1, pod_template=kubernetes.client.V1PodTemplateSpec(
    spec=kubernetes.client.V1PodSpec(containers=[kubernetes.client.V1Container(name="it", image="it")])
))
running = telemetry.start()
this_host().spawn_procs().get()
assert b"monarch_" in urlopen(running.metrics_url, timeout=60).read()
PYTHON
