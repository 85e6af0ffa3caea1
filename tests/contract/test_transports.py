"""How a local job listens. The choice is per process, so each test runs a fresh one."""

import pytest
from probes import run_code

PRELUDE = """
import os, subprocess, sys
from monarch.actor import *

class Adder(Actor):
    @endpoint
    def add(self, a, b):
        return a + b

    @endpoint
    def ask(self, peer):
        return peer.add.call_one(1, 2).get()

def works():
    adders = this_host().spawn_procs({"gpus": 2}).spawn("adders", Adder)
    return adders.slice(gpus=0).ask.call_one(adders.slice(gpus=1)).get() == 3

def refusal(transport):
    try:
        enable_transport(transport)
    except Exception as error:
        return type(error).__name__
"""


@pytest.mark.parametrize(
    ("chosen", "other"),
    [
        ("'tcp'", "'ipc'"),
        ("'ipc'", "'tcp'"),
        ("ChannelTransport.Unix", "ChannelTransport.TcpWithLocalhost"),
        ("'tcp://127.0.0.1:0'", "'ipc'"),
        ("'tcp://localhost:0@tcp://127.0.0.1:0'", "'ipc'"),
        ("'ipc://job.sock'", "'tcp'"),
    ],
)
def test_a_transport_works_and_cannot_be_changed(chosen, other, tmp_path):
    code = f"print(refusal({chosen}), works(), refusal({chosen}), refusal({other}))"
    assert run_code(PRELUDE + code, cwd=tmp_path) == "None True None RuntimeError\n"
    assert list(tmp_path.iterdir()) == []


def test_by_hostname_still_counts_as_tcp_and_needs_no_dns():
    code = """
import socket
def no_dns(*_, **__):
    raise socket.gaierror("no DNS here")
socket.getaddrinfo = no_dns
named = ChannelTransport.TcpWithHostname
print(refusal(named), refusal("tcp"), works(), refusal(named), refusal("ipc"))
"""
    assert run_code(PRELUDE + code) == "None None True None RuntimeError\n"


def test_a_bad_address_changes_nothing_and_the_default_is_a_choice_too():
    code = "print(refusal('pigeon'), refusal('tcp://127.0.0.1'), works(), refusal('ipc'))"
    assert run_code(PRELUDE + code) == "ValueError ValueError True RuntimeError\n"


def test_local_meshes_need_no_dns(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("""
import socket, sys

def refuse_names(event, args):
    lookups = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
    if event in lookups and args[0] != "127.0.0.1":
        print("looked up", args[0], file=sys.stderr)
        raise socket.gaierror("no DNS here")

sys.addaudithook(refuse_names)
socket.gethostname = lambda: "unresolvable"
""")
    code = "import socket; print(socket.gethostname(), works())"
    assert run_code(PRELUDE + code, env={"PYTHONPATH": str(tmp_path)}) == "unresolvable True\n"


@pytest.mark.parametrize("transport", ["tcp", "ipc"])
def test_two_jobs_share_a_machine(transport):
    job = f"{PRELUDE}enable_transport({transport!r}); print(works(), flush=True)\n"
    with_a_guest = f"{job}subprocess.run([sys.executable, '-c', sys.argv[1]]); print(works())"
    assert run_code(with_a_guest, job).split() == ["True"] * 3
