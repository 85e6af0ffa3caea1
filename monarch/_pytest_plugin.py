"""The pytest plugin. Every project's tests load it, so it imports the simulator only on demand."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from monarch.sim import Simulation

_SEED = "_monarch_seed"
_simulation_key = pytest.StashKey["Simulation"]()

# What an ambient simulation starts with; the simulator reads it.
ambient_seed = 0


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("monarch").addoption(
        "--sim-seed", type=int, metavar="N", help="run every simulated test with this one seed"
    )


def pytest_configure(config: pytest.Config) -> None:
    global ambient_seed
    ambient_seed = config.getoption("sim_seed") or 0
    config.addinivalue_line(
        "markers",
        "sim(seeds=1, **options): run the test as the controller of a monarch.sim.Simulation,"
        " once for each seed",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("sim")
    if marker is None:
        return
    seeds = marker.kwargs.get("seeds", 1)
    if marker.args or type(seeds) is not int or seeds < 1:
        pytest.fail(
            f"{metafunc.definition.nodeid}: write @pytest.mark.sim(seeds=N), with N from 1 up",
            pytrace=False,
        )
    # First, so that the meshes of other fixtures are simulated too.
    metafunc.fixturenames[:] = dict.fromkeys([_SEED, "_monarch_simulation", *metafunc.fixturenames])
    if seeds > 1 and metafunc.config.getoption("sim_seed") is None:
        metafunc.parametrize(_SEED, range(seeds), ids="seed{}".format, indirect=True)


@pytest.fixture(name=_SEED)
def _seed(request: pytest.FixtureRequest) -> int:
    return getattr(request, "param", ambient_seed)


@pytest.fixture
def _monarch_simulation(request: pytest.FixtureRequest) -> Iterator["Simulation | None"]:
    if _hypothesis_handle(request.node):
        yield None  # each example gets its own
        return
    with _new_simulation(request.node, request.getfixturevalue(_SEED)) as simulation:
        yield simulation


@pytest.fixture
def sim(_monarch_simulation: "Simulation | None") -> "Simulation":
    """A fresh Simulation, with the test as its controller."""
    if _monarch_simulation is None:
        pytest.fail("a Hypothesis test has a simulation per example: use monarch.sim.current()")
    return _monarch_simulation


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    undo = pytest.MonkeyPatch()
    if isinstance(item, pytest.Function):
        if handle := _hypothesis_handle(item):
            undo.setattr(handle, "inner_test", _per_example(item, handle.inner_test))
            if item.get_closest_marker("sim"):  # bypasses pytest-asyncio's own way of running it
                undo.setattr(item, "runtest", functools.partial(pytest.Function.runtest, item))
        elif simulation := item.stash.get(_simulation_key, None):
            undo.setattr(item, "runtest", functools.partial(_run_as_controller, item, simulation))
    try:
        return (yield)
    finally:
        undo.undo()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    try:
        return (yield)
    finally:
        _close_ambient()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    simulator = sys.modules.get("monarch.sim._simulation")
    if report.failed and simulator and (simulation := simulator.latest):
        text = f"seed {simulation.seed}"
        if simulation is item.stash.get(_simulation_key, None) or simulation._is_ambient:
            test = item.nodeid.partition("[")[0]
            text += f"; replay with: pytest {test} --sim-seed {simulation.seed}"
        text += "".join(f"\nat {time:.6f} s: {fault}" for time, fault in simulation.fired[-20:])
        report.sections.append(("monarch simulation", text))
    return report


def pytest_runtest_logstart() -> None:
    if simulator := sys.modules.get("monarch.sim._simulation"):
        vars(simulator)["latest"] = None


def _hypothesis_handle(item: Any) -> Any:
    return getattr(getattr(item, "obj", None), "hypothesis", None)


def _new_simulation(item: pytest.Item, seed: int) -> "Simulation":
    from monarch.sim import Simulation

    marker = item.get_closest_marker("sim")
    options = {k: v for k, v in marker.kwargs.items() if k != "seeds"} if marker else {}
    simulation = item.stash[_simulation_key] = Simulation(seed, **options)
    return simulation


def _run_as_controller(item: pytest.Function, simulation: "Simulation") -> None:
    arguments = {name: item.funcargs[name] for name in item._fixtureinfo.argnames}
    try:
        simulation.run(functools.partial(item.obj, **arguments))
        simulation._settle()
    except BaseException as error:
        simulation._failed_with = error
        raise


def _per_example(item: pytest.Function, inner_test: Any) -> Any:
    marked = item.get_closest_marker("sim") is not None

    def run(*args: Any, **kwargs: Any) -> Any:
        if marked:
            seed = item.callspec.params.get(_SEED) if hasattr(item, "callspec") else None
            seed = seed if isinstance(seed, int) else ambient_seed
            return _new_simulation(item, seed).run(functools.partial(inner_test, *args, **kwargs))
        with _one_example():
            return inner_test(*args, **kwargs)

    async def run_async(*args: Any, **kwargs: Any) -> Any:
        with _one_example():
            return await inner_test(*args, **kwargs)

    # pytest-asyncio wraps an async test in its turn, unless we run it ourselves.
    stays_async = inspect.iscoroutinefunction(inner_test) and not marked
    return functools.wraps(inner_test)(run_async if stays_async else run)


@contextlib.contextmanager
def _one_example() -> Iterator[None]:
    try:
        try:
            yield
        finally:
            _close_ambient()
    except BaseException as error:
        if errors := sys.modules.get("monarch.sim._errors"):
            errors.raise_as_exception(error)
        raise


def _close_ambient() -> None:
    if simulator := sys.modules.get("monarch.sim._simulation"):
        simulator.close_ambient(sys.exception())
