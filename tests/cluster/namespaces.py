"""Machines made of Linux namespaces, on a bridge that has a namespace of its own.

Each has its own network, host name, mounts and process ids. Its first process reads a pipe from
the tests, so everything on it ends when they do, however they do.
"""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
# A shell reaps the orphans that it inherits for as long as it waits for a command.
_INIT = "echo; cat; exit"


class _Entered(subprocess.Popen):
    """nsenter forks, and passes no signal on."""

    def send_signal(self, number):
        with contextlib.suppress(OSError):
            if self.poll() is None:
                os.kill(next(iter(_children(self.pid)), self.pid), number)


def _children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


class Machine:
    def __init__(self, name, ip=None, ip6=None):
        self.name, self.ip, self.ip6 = name, ip, ip6
        namespaces = ["--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child"]
        self._holder = subprocess.Popen(
            ["unshare", *namespaces, "sh", "-c", _INIT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), "cannot make namespaces, which takes root"
        (self.pid,) = _children(self._holder.pid)
        self._started = []
        self.run(f"hostname {name} && ip link set lo up")

    def command(self, *command, cwd=None):
        """The command line that runs `command` there."""
        namespaces = ["--net", "--uts", "--mount", "--pid", f"--wdns={cwd or os.getcwd()}"]
        return ["nsenter", f"--target={self.pid}", *namespaces, *map(str, command)]

    def popen(self, command, cwd=None, **options):
        """What is left running ends with the machine."""
        self._started.append(_Entered(self.command(*command, cwd=cwd), **options))
        return self._started[-1]

    def run(self, script):
        done = subprocess.run(
            self.command("sh", "-ec", script),
            env={"PATH": _PATH},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, f"{script}\n{done.stderr}"
        return done.stdout

    def pids(self):
        """Of its live processes, as it numbers them."""
        found = set()
        for stat in Path(f"/proc/{self.pid}/root/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                if stat.read_text().rpartition(")")[2].split()[0] != "Z":
                    found.add(int(stat.parent.name))
        return found

    @contextlib.contextmanager
    def entered(self):
        """Puts this thread on its network, with the threads and processes that it then starts."""
        with open("/proc/thread-self/ns/net") as ours, open(f"/proc/{self.pid}/ns/net") as its:
            _set_network(its)
            try:
                yield
            finally:
                _set_network(ours)

    def close(self):
        self._holder.communicate(timeout=60)
        for process in self._started:
            with process:
                process.kill()


def _set_network(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns")


class Cluster:
    """`head`, for the controller, and `hosts`. Faults happen in the switch, unseen by either."""

    def __init__(self, hosts):
        self._machines = []
        try:
            self._switch = Machine("switch")
            self._machines.append(self._switch)
            self._switch.run("ip link add name lan type bridge && ip link set dev lan up")
            self.head = self._plug_in("head")
            self.hosts = [self._plug_in(f"node{number}") for number in range(hosts)]
        except BaseException:
            self.close()
            raise

    def partition(self, machine, one_way=False):
        """Drops what it sends; and, unless `one_way`, what is sent to it."""
        self._drop(f"iifname {machine.name}", *([] if one_way else [f"oifname {machine.name}"]))

    def lose_packets(self, percent):
        self._drop(f"numgen random mod 100 < {percent}")

    def dropped(self):
        """How many packets, since the last `heal`."""
        words = self._switch.run("nft list ruleset").split()
        return sum(int(words[at + 1]) for at, word in enumerate(words) if word == "packets")

    def heal(self):
        self._switch.run("nft flush ruleset")

    def close(self):
        while self._machines:
            self._machines.pop().close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _drop(self, *matches):
        # Only IP: were ARP lost too, senders would be told that there is no route.
        rules = "".join(f"ether type != arp {match} counter drop; " for match in matches)
        chain = f"chain faults {{ type filter hook forward priority 0; {rules}}}"
        self._switch.run(f"nft 'table bridge faults {{ {chain}; }}'")

    def _plug_in(self, name):
        number = len(self._machines)
        machine = Machine(name, f"10.77.0.{number}", f"fd77::{number}")
        self._machines.append(machine)
        # From outside, where both machines' process ids mean something.
        link = f"name {name} netns {self._switch.pid} type veth peer name eth0 netns {machine.pid}"
        enter = ["nsenter", f"--target={self._switch.pid}", "--net"]
        subprocess.run(
            [*enter, "ip", "link", "add", *link.split()], env={"PATH": _PATH}, check=True
        )
        self._switch.run(f"ip link set dev {name} master lan up")
        machine.run(
            f"ip addr add {machine.ip}/24 dev eth0; ip addr add {machine.ip6}/64 dev eth0 nodad\n"
            "ip link set dev eth0 up"
        )
        return machine
