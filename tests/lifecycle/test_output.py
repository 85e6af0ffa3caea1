"""What workers print and log."""

import pytest

from lifecycle.actors import Worker, logged
from lifecycle.support import values
from monarch.actor import config, context


def test_hello_world_prints_nothing_of_ours(script):
    assert script("""
        workers = this_host().spawn_procs({"gpus": 2}).spawn("workers", Worker)
        workers.run.call(print, "hello").get()
    """).finish() == (0, "hello\nhello\n", "")


def test_a_progress_bar_shows_live(script):
    controller = script(r"""
        worker = proc_mesh(gpus=1).spawn("worker", Worker)
        worker.run.call(lambda: print("\r50%", end="")).get()
        sys.stdin.read()
    """)
    assert controller.read_until("%") == "\r50%"
    assert controller.finish() == (0, "", "")


@pytest.mark.parametrize("death", ["os._exit(1)", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_the_last_line_before_a_death_arrives(script, death):
    assert script(f"""
        def die():
            print("last words")
            print("last error", file=sys.stderr)
            {death}
        assert proc_mesh(gpus=1).spawn("worker", Worker).run.call(die).exception()
    """).finish() == (0, "last words\n", "last error\n")


@pytest.mark.parametrize("message", [("step 1%",), ("step %d%%", 1)])
def test_an_actors_log_records_are_prefixed(backend, message):
    workers = backend.proc_mesh(gpus=2).spawn("top 5%s", Worker)
    names = values(workers.run, lambda: str(context().actor_instance))
    assert names[0] != names[1]
    assert values(workers.run, logged, *message) == [[f"[actor={name}] step 1%"] for name in names]
    assert logged(*message) == ["[actor=<root>] step 1%"]


def test_a_logged_exception_is_prefixed_too(backend):
    actor = backend.proc_mesh(gpus=1).spawn("worker", Worker)
    [name] = values(actor.run, lambda: str(context().actor_instance))
    assert values(actor.run, logged, OSError("disk full")) == [[f"[actor={name}] disk full"]]


def test_the_prefix_can_be_turned_off(backend):
    config.prefix_python_logs_with_actor = False
    actor = backend.proc_mesh(gpus=1).spawn("worker", Worker)
    assert values(actor.run, logged, "plain") == [["plain"]]
