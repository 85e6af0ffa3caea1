import os
import re
import subprocess
import sys

import pytest


@pytest.mark.long
@pytest.mark.timeout(0 if "MONARCH_TEST_SAMPLES" in os.environ else 1800)
def test_torchs_own_samples_give_eagers_answer_or_a_clear_error():
    """In a process of its own, as importing the samples changes torch, and an op might crash."""
    command = [sys.executable, "-m", "tensors.conformance"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    agreed, refused = map(int, re.findall(r"(\d+) agree, (\d+) refused", done.stdout)[-1])
    assert agreed > max(3000, 100 * refused), done.stdout
