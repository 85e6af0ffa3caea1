"""The demo's training function, unchanged, through the deletion of a pod."""

import functools
import sys
import tempfile
from pathlib import Path

import pytest

from kube.cluster import PATIENCE_S, until
from kube.support import ROOT
from monarch.actor import proc_mesh
from monarch.sim import Simulation

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("kubelet")]


def trained(procs, on_step=lambda step, loss: None):
    from data_parallel import Config, train
    from train_lm import read_text

    config = Config(steps=20, checkpoint_every_steps=5)
    with tempfile.TemporaryDirectory() as folder:
        return train(procs, read_text(None), Path(folder, "checkpoint.pt"), config, on_step)


@functools.cache
def undisturbed():
    with Simulation():
        return trained(proc_mesh(hosts=2, gpus=1))


@pytest.mark.parametrize("is_outside", [False, True], ids=["inside", "outside"])
def test_a_deleted_pod_changes_no_loss(namespace, request, monkeypatch, is_outside):
    monkeypatch.setattr(sys, "path", list(sys.path))
    if is_outside:
        request.getfixturevalue("outside")
    hosts = namespace.job(2, out_of_cluster=is_outside).state().hosts
    hosts.sync_workspace(ROOT / "examples").get(PATIENCE_S)
    victims = namespace.names("pods")[:1]  # from outside, it is the gateway too

    def on_step(step, loss):
        if step == 8 and victims:
            name = victims.pop()
            uid = namespace.ask("DELETE", f"pods/{name}")["metadata"]["uid"]
            # Steps are so short that training could end before the signal came.
            until(lambda: not is_running(namespace.get(f"pods/{name}"), uid), "the pod to stop")

    result = trained(hosts.spawn_procs({"gpus": 1}, escalate=False), on_step)
    assert [restart.resumed_from for restart in result.restarts] == [5]
    assert (result.losses, result.final_loss) == (undisturbed().losses, undisturbed().final_loss)


def is_running(pod, uid):
    return pod and pod["metadata"]["uid"] == uid and pod["status"]["phase"] == "Running"
