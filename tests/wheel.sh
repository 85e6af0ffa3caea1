#!/usr/bin/env bash
# Builds a wheel, and uses it as a stranger would: in a new environment, away from the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

mkdir source
cp -r "$root"/{monarch,pyproject.toml,README.md} source
"$root/.venv/bin/python" -m venv env
pip() { env/bin/python -m pip --quiet --disable-pip-version-check "$@"; }
pip wheel --no-deps --wheel-dir wheels ./source
rm -r source
# Without torch, which none of this may need.
pip install --constraint "$root/requirements-dev.txt" click cloudpickle greenlet msgpack pytest rich uvloop
pip install --no-deps wheels/*.whl

awk '/^```$/ && inside {exit} inside; /^```python$/ {inside = 1}' "$root/README.md" >hello.py
expected="['hello world from 0', 'hello world from 1']"
[ "$(env/bin/python hello.py)" = "$expected" ]
[ "$(env/bin/monarch sim --trace hello.html hello.py)" = "$expected" ]
grep -q '<html' hello.html

cat >test_plugin.py <<'PYTHON'
import time

import pytest


@pytest.mark.sim(seeds=2)
def test_time_is_virtual(sim):
    time.sleep(3600)
    assert sim.now == 3600
PYTHON
timeout 60 env/bin/pytest --quiet --strict-markers test_plugin.py
