"""What a user's signal handler may do, and what a scheduler's notice does to a job."""

import os
import signal

import pytest

from lifecycle.support import descendants, running, until

TICKING = """
def tick(sink):
    '''Sends from a handler and from the code that it interrupts. Gives what each has sent.'''
    ticks, sent = [], 0

    def on_tick(*_):
        ticks.append(-len(ticks) - 1)
        if len(ticks) % 2:
            sink.take.broadcast(ticks[-1], b"")
        else:
            sink.take.call_one(ticks[-1], b"").get(PATIENCE_S)
        signal.setitimer(signal.ITIMER_REAL, 0.0002 * (len(ticks) < 500))

    signal.signal(signal.SIGALRM, on_tick)
    assert signal.getsignal(signal.SIGALRM) is on_tick
    on_tick()
    while len(ticks) < 500:
        sink.take.broadcast(sent + 1, b"")
        assert sink.echo.call_one(sent).get(PATIENCE_S) == sent
        sent += 1
    taken = sink.taken.call_one().get(PATIENCE_S)
    assert [n for n in taken if n < 0] == ticks
    assert [n for n in taken if n > 0] == list(range(1, sent + 1))
    return "all arrived once"

sink = proc_mesh(gpus=1).spawn("sink", Sink)
"""


@pytest.mark.parametrize(
    "where",
    ["tick(sink)", 'proc_mesh(gpus=1).spawn("ticker", Worker).run.call_one(tick, sink).get()'],
    ids=["controller", "actor"],
)
def test_a_handler_may_send_and_wait(script, where):
    assert script(f"{TICKING}print({where})").finish() == (0, "all arrived once\n", "")


def test_get_keeps_its_timeout(script):
    """The answer never comes, so a timeout that is lost is a hang."""
    run = script("""
        proc_mesh(gpus=1).spawn("worker", Worker).get()
        port, receiver = Channel.open()
        never = receiver.recv()

        def times_out(timeout):
            try:
                never.get(timeout=timeout)
            except TimeoutError:
                return True

        print(all(times_out(timeout) for timeout in (1e-5, 1e-4, 1e-3) * 300))
        signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.3))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        print(times_out(0.2))
    """)
    assert run.finish() == (0, "True\nTrue\n", "")


def signal_whole_job(run, number):
    """As a scheduler does. Gives every process of the job."""
    family = [*descendants(run.pid), run.pid]
    for pid in family:
        os.kill(pid, number)
    return family


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_job_that_handles_the_notice_can_save_its_work(script, number):
    run = script(f"""
        noticed = []

        def take_notice():
            signal.signal({number}, lambda *_: noticed.append(True))

        def wait_for_notice():
            while not noticed:
                time.sleep(0.01)
            return "saved"

        take_notice()
        procs = this_host().spawn_procs({{"gpus": 2}}, bootstrap=take_notice)
        workers = procs.spawn("workers", Worker)
        saving = workers.run.call(wait_for_notice)
        procs.initialized.get()
        print("ready", flush=True)
        wait_for_notice()
        late = this_host().spawn_procs().spawn("late", Worker)
        print(saving.get().values(), late.bump.call_one().get())
    """)
    run.read_until("ready\n")
    family = signal_whole_job(run, number)
    assert run.finish() == (0, "['saved', 'saved'] 1\n", "")
    until(lambda: not any(map(running, family)))


IDLE = """
workers = this_host().spawn_procs({"gpus": 2}).spawn("workers", Worker)
print(workers.host_pid.call().get().values()[0], flush=True)
time.sleep(1000)
"""


def test_a_job_with_no_handlers_ends_and_leaves_nothing(script):
    run = script(IDLE)
    run.read_until()
    family = signal_whole_job(run, signal.SIGTERM)
    assert run.finish()[0] == -signal.SIGTERM
    until(lambda: not any(map(running, family)))


@pytest.mark.parametrize("frozen", ["template", "agent", "everything"])
def test_nothing_outlives_a_killed_controller_although_it_is_frozen(script, frozen):
    run = script(IDLE)
    template, family = int(run.read_until()), descendants(run.pid)
    parts = {"template": [template], "agent": [os.getpgid(template)], "everything": family}
    for pid in parts[frozen]:
        assert pid in family
        os.kill(pid, signal.SIGSTOP)
    run.process.kill()
    until(lambda: not any(map(running, family)))
