"""The real doorbell, on which every blocking call waits."""

import _thread
import threading

import pytest

from monarch.runtime.seam import Threads


@pytest.mark.timeout(60)
def test_ctrl_c_that_did_not_break_into_the_wait_still_ends_it():
    # As when a signal lands between Python's last look for one and the system call.
    threading.Timer(0.1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        Threads().doorbell().wait(None, "nothing")


def test_a_wait_of_several_spans_ends_by_its_timeout_or_by_a_ring():
    bell = Threads().doorbell()
    assert not bell.wait(1.1, "nothing")
    threading.Timer(1.1, bell.ring).start()
    assert bell.wait(60, "a ring")
