"""The wait that the tensor engine uses."""

import pytest

from monarch.actor import debug_client
from monarch.debugger import relay

from .support import Stream, parked


def test_ranks_get_the_terminal_one_at_a_time(isolated_backend, type_in, capsys):
    debug_client()
    streams = isolated_backend.proc_mesh(gpus=2).spawn("streams", Stream)
    type_in(*["self.value += 10", "c"] * 2)
    assert relay.wait(streams.run.call(), 60).values() == [10, 11]
    output = capsys.readouterr().out
    assert output.count("streams rank 0 is parked") == output.count("streams rank 1 is parked") == 1


def test_at_the_end_of_input_ranks_stay_parked(isolated_backend, type_in, console):
    debug_client()
    result = isolated_backend.proc_mesh(gpus=2).spawn("streams", Stream).run.call()
    parked(2)
    with pytest.raises(TimeoutError, match=r"within 0\.01 s"):
        relay.wait(result, 0.01)
    console("continue")
    assert relay.wait(result, 60).values() == [0, 1]
