"""What telemetry costs a job that does nothing but make calls."""

import statistics
import tempfile

import actors
import measure

import monarch
from monarch import telemetry
from monarch.actor import shutdown_context

PAIRS = 5


def _calls_per_s(is_on: bool) -> float:
    """In a job of its own, since telemetry stays on until its job ends."""
    with tempfile.TemporaryDirectory() as folder:
        config = telemetry.TelemetryConfig(path=f"{folder}/history.sqlite")
        job = telemetry.start(config) if is_on else None
        rate = actors.in_flight()
        if job is not None:
            [row] = job.query("SELECT count FROM timings WHERE name = 'echo'")["rows"]
            measure.expect(divmod(row["count"], measure.IN_FLIGHT)[1], 1)  # it counted them all
        shutdown_context().get()
    return rate


def telemetry_in_flight() -> float:
    """The two alternate, since the machine's speed drifts."""
    return statistics.median(_calls_per_s(True) / _calls_per_s(False) for _ in range(PAIRS))


if __name__ == "__main__":
    measure.main(monarch, [telemetry_in_flight])
