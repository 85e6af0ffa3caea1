"""What a worker refuses, and what a failed attach says. The workers here are threads."""

import os
import socket
import threading

import pytest
from lifecycle.support import lost

from monarch import config
from monarch.actor import attach_to_workers, shutdown_context, this_host
from monarch.actor._workers import Worker
from monarch.backends.net import addresses, handover, network
from monarch.backends.trust import token
from monarch.backends.trust.banner import BANNER, BANNER_BYTES, PRODUCT
from monarch.backends.workers import attachment
from workers.support import PATIENCE_S, Runner, on_each


@pytest.fixture
def serve(real_backend):
    workers = []

    def start(address="tcp://127.0.0.1:0", ca=None, private_key=None, token_text=None):
        workers.append(Worker(address, ca, private_key, token_text))
        return workers[-1].address

    yield start
    shutdown_context().get()
    for worker in workers:
        worker.end().get(PATIENCE_S)


@pytest.fixture
def unused_address():
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield addresses.tcp(*reserved.getsockname())


def problem(address, **tls):
    with pytest.raises(ConnectionError) as caught:
        attach_to_workers(workers=[address], **tls).initialized.get(PATIENCE_S)
    assert address in str(caught.value)
    return str(caught.value)


def answer_once(greeting):
    listener = socket.create_server(("127.0.0.1", 0))

    def answer():
        with listener, listener.accept()[0] as sock:
            sock.sendall(greeting)

    threading.Thread(target=answer, daemon=True).start()
    return addresses.tcp(*listener.getsockname())


def test_a_failed_attach_names_the_worker_and_the_remedy(serve, unused_address, monkeypatch):
    good, foreign = serve(), serve(token_text="another user's")
    assert "same MONARCH_TOKEN" in problem(foreign)
    assert "not a Monarch worker" in problem(answer_once(b"SSH-2.0-OpenSSH\r\n"))
    assert "same version of Monarch" in problem(answer_once(PRODUCT + b"\x63\0"))
    with config.configured(attach_timeout="1500ms"):
        assert "nothing listens there, for 1.5 s (attach_timeout)" in problem(unused_address)
    with monkeypatch.context() as patch:
        patch.setattr(attachment, "versions", lambda: {"Python": "3.99"})
        assert "this program runs Python 3.99" in problem(good)
        patch.setattr(attachment, "versions", lambda: {"Monarch": "99"})
        assert "this program runs Monarch 99" in problem(good)

    hosts = attach_to_workers(workers=[good, foreign])
    runners = hosts.spawn_procs(escalate=False).spawn("runners", Runner)
    assert "same MONARCH_TOKEN" in str(lost(runners.read.call()))
    assert hosts.slice(hosts=0).initialized.get(PATIENCE_S)
    assert runners.slice(hosts=0).read.call_one().get(PATIENCE_S) == []


def test_a_worker_may_start_after_its_client(serve, unused_address):
    config.configure(attach_timeout=PATIENCE_S)
    hosts = attach_to_workers(workers=[unused_address])
    pending = hosts.spawn_procs().spawn("runner", Runner).add.call_one(1)
    on_each(this_host(), int)  # by now our own agent has tried that address too
    serve(unused_address)
    assert pending.get(PATIENCE_S) == 1


def test_idle_and_garbage_connections_do_not_starve_a_worker(serve):
    address = serve()

    def dial(data=b""):
        sock = socket.create_connection(addresses.parse(address)[1], timeout=PATIENCE_S)
        assert sock.recv(BANNER_BYTES).startswith(BANNER)
        sock.sendall(data)
        return sock

    def assert_hung_up(sock):
        with sock:
            try:
                while sock.recv(4096):
                    pass
            except ConnectionResetError:
                pass

    for garbage in (b"GET / HTTP/1.1\r\n" * 9, handover.TO_THE_WORKER + os.urandom(200)):
        assert_hung_up(dial(garbage))
    idle = [dial(handover.TO_THE_WORKER[: n % 9]) for n in range(network.HANDSHAKES_MAX + 9)]
    for oldest in idle[:9]:
        oldest.settimeout(network.HANDSHAKE_TIMEOUT_S / 2)
        assert_hung_up(oldest)
    assert on_each(attach_to_workers(workers=[address]), int, "1") == [1]
    for sock in idle:
        sock.close()


def test_tls_must_match_on_both_sides(serve, certificates, caplog):
    ours, theirs = certificates
    secure, plain, foreign = serve(**ours), serve(), serve(**theirs)
    distrustful = serve(ca=theirs["ca"], private_key=ours["private_key"])
    assert "it requires TLS" in problem(secure)
    with pytest.raises(RuntimeError, match=r"started without TLS.*enable_transport"):
        attach_to_workers(workers=[secure], **ours)
    shutdown_context().get()

    assert "it does not use TLS" in problem(plain, **ours)
    assert "TLS failed: " in problem(foreign, **ours)
    assert "it refused our certificate" in problem(distrustful, **ours)
    large = os.urandom(3 << 20)
    hosts = attach_to_workers(workers=[secure, secure], **ours)
    assert on_each(hosts, bytes, large) == [large] * 2
    hosts.shutdown().get(PATIENCE_S)
    assert "may still be running" not in caplog.text
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(addresses.parse(secure)[1])


def test_the_token_file_is_made_once_and_kept_private(monkeypatch, tmp_path):
    monkeypatch.delenv("MONARCH_TOKEN")
    monkeypatch.setenv("HOME", str(tmp_path))
    seen = []
    threads = [threading.Thread(target=lambda: seen.append(token.user_token())) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    (path,) = (tmp_path / ".monarch").iterdir()
    assert seen == [token.user_token()] * 8
    assert path.stat().st_mode & 0o777 == 0o600

    with monkeypatch.context() as patch:
        patch.setenv("MONARCH_TOKEN", token.user_token_text())
        assert token.user_token() == seen[0]
        patch.setenv("MONARCH_TOKEN", " ")
        with pytest.raises(ValueError, match="MONARCH_TOKEN is empty"):
            token.user_token()
    path.chmod(0o644)
    with pytest.raises(PermissionError, match="chmod 600"):
        token.user_token()


def test_a_token_file_of_version_1_gives_the_same_token(monkeypatch, tmp_path, request):
    monkeypatch.delenv("MONARCH_TOKEN")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".monarch").mkdir()
    (tmp_path / ".monarch/token").touch(0o600)
    stored = request.config.rootpath / "tests/fixtures/token_v1.txt"
    (tmp_path / ".monarch/token").write_bytes(stored.read_bytes())
    assert token.user_token().hex().startswith("200b6b529de84d25a00af1fa19ba209a")
