"""The dashboard, in Debian's Chromium."""

import logging
import os
import signal
import subprocess
import sys
import time

import pytest

from monarch import telemetry
from monarch.actor import local_host_mesh, proc_mesh
from monarch.sim import Simulation
from monarch.telemetry import TelemetryConfig
from telemetry.browser import chromium
from telemetry.support import HOSTILE, Trainer, table

pytestmark = pytest.mark.long
# Logs carry the mesh's name, and pytest's workers cannot report one with a lone surrogate.
MARKUP = HOSTILE.replace("\ud800", "")


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as page:
        yield page


@pytest.fixture
def job(page, real_backend):
    job = telemetry.start(TelemetryConfig(include_dashboard=True, dashboard_port=0))
    page.open(job.dashboard_url)
    page.wait_for("#health", "No mesh is running")
    return job


def test_the_demos_kill_and_recovery_appear_live(job, page, tmp_path):
    from data_parallel import Config, train
    from train_lm import kill_worker, read_text

    procs, restarts = proc_mesh(gpus=2), []

    def on_step(step, loss):
        if step == 3 and not restarts:
            page.wait_for("#meshes", "trainers")
            page.wait_for("#figures", "2 / 2")
            assert page.text("#failures") == "Nothing has failed."
            kill_worker(procs, 1)
        elif step == 4:
            page.wait_for("#failures", "recovered in")
            page.wait_for("#figures", "2 / 2")
            assert "Down" not in page.text("#health")

    def on_restart(restart):
        restarts.append(restart)
        page.wait_for("#health", "Down: ")
        page.wait_for("#figures", "1 / 2")
        assert "trainers[1]" in page.text("#health")
        assert "its process was killed by SIGKILL" in page.text("#failures")

    config = Config(steps=4, checkpoint_every_steps=2)
    train(procs, read_text(None), tmp_path / "checkpoint.pt", config, on_step, on_restart)
    assert len(restarts) == 1
    assert "1\nfailure" in page.text("#figures")


def test_a_planted_straggler_is_named_and_a_click_reaches_its_stack(job, page):
    trainers = proc_mesh(gpus=4).spawn("trainers", Trainer)
    for _ in range(4):
        trainers.step.call(0.05, 2, 0.5).get()
    page.wait_for("#stragglers", "trainers[2]")
    trainers.step.broadcast(0.05, 2, 600)
    page.wait_for("#stragglers", "stuck")
    page.click("#stragglers .item")
    page.wait_for("#stacks", "in read_from_a_slow_disk\n    time.sleep(seconds)")
    page.wait_for("#logs", "the disk is slow")
    assert (page.text("#who"), page.text("#calls").count("step()")) == ("trainers[2]", 5)
    page.click("#close")
    page.click(".mesh canvas")
    page.wait_for("#who", "trainers[0]")
    page.wait_for("#stacks", "none of your code")
    stuck = "SELECT pid FROM actors JOIN procs ON procs.id = proc_id WHERE endpoint = 'step'"
    [(pid,)] = table(job, stuck)
    os.kill(pid, signal.SIGKILL)  # a stop would wait for its sleep
    page.wait_for("#failures", "last seen in step()")


def log_it():
    logging.getLogger("train").error(MARKUP)


def test_a_large_simulation_opens_afterwards_and_its_names_stay_text(page):
    with Simulation():
        telemetry.start(TelemetryConfig(retention_secs=0, path="run.sqlite"))
        trainers = local_host_mesh(64).spawn_procs({"gpus": 8}, escalate=False)
        trainers = trainers.spawn(MARKUP, Trainer)
        for _ in range(3):
            trainers.step.call(1, 300, 2).get()
        odd = trainers.flatten("rank").slice(rank=300)
        odd.run.call_one(log_it).get()
        odd.fail.call_one(HOSTILE).exception()
        trainers.flatten("rank").slice(rank=7).fail.broadcast(HOSTILE)
        time.sleep(7 * 86400)
    command = [sys.executable, "-m", "monarch", "dashboard", "--history=run.sqlite", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            page.open(server.stdout.readline().strip())
            page.wait_for("#clock", "simulated 168 h")
            place = "(card => card.corner(300))([...cards.values()][0])"
            page.click(".mesh canvas", *(it + 2 for it in page.evaluate(place)))
            page.wait_for("#who", "[300]")
            page.wait_for("#stacks", "needs the script to be running")
            for part in ("#meshes", "#stragglers", "#failures", "#logs", "#calls", "#who"):
                assert "<img src=x onerror=" in page.text(part)
        finally:
            server.kill()
    assert page.evaluate("[document.images.length, document.scripts.length]") == [0, 1]
