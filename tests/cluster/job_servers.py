"""Real OpenSSH and Slurm servers on the tests' hosts. All of their files are in one folder."""

import os
import subprocess
import time
from pathlib import Path

import monarch

CHECKOUT = Path(monarch.__file__).parents[1]


def eventually(check, what, timeout_s=60):
    """For servers that announce nothing."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := check()):
        assert time.monotonic() < deadline_s, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def serve(host, folder, name, command, env=None):
    """With a /run of its own, since daemons keep things there that no option moves."""
    private = 'mount -t tmpfs none /run && mkdir -m 755 /run/sshd && exec "$@"'
    with open(folder / f"{name}.log", "ab") as log:
        return host.popen(
            ["unshare", "--mount", "sh", "-c", private, "sh", *map(str, command)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={"PATH": f"{os.environ['PATH']}:/usr/sbin", **(env or {})},
        )


def logged(folder, name, text):
    log = folder / f"{name}.log"
    try:
        eventually(lambda: text in log.read_text(), f"{name} to say {text!r}")
    except AssertionError as error:
        error.add_note(log.read_text())
        raise


class Ssh:
    """An sshd on each host. `args` make ssh know them by their names, which DNS does not."""

    def __init__(self, hosts, folder, *sshd_options):
        self.names = [host.name for host in hosts]
        self.args = ["-F", str(folder / "ssh_config")]
        self.home = folder / "home"
        self.home.mkdir()
        for key in ("host_key", "user_key"):
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
            subprocess.run(command, check=True)
        (folder / "known_hosts").write_text(f"* {(folder / 'host_key.pub').read_text()}")
        aliases = zip(self.names, hosts, strict=True)
        (folder / "ssh_config").write_text(
            "".join(f"Host {name}\nHostName {host.ip}\n" for name, host in aliases)
            + f"""Host *
            IdentityFile {folder}/user_key
            IdentitiesOnly yes
            IdentityAgent none
            UserKnownHostsFile {folder}/known_hosts
            GlobalKnownHostsFile /dev/null
            UpdateHostKeys no
            KexAlgorithms curve25519-sha256
            """
        )
        (folder / "sshd_config").write_text(
            f"""
            HostKey {folder}/host_key
            AuthorizedKeysFile {folder}/user_key.pub
            AuthenticationMethods publickey
            PermitUserRC no
            StrictModes no
            PidFile none
            SetEnv HOME={self.home} TMPDIR={self.home} PYTHONPATH={CHECKOUT}
            """
        )
        for name, host in zip(self.names, hosts, strict=True):
            options = ["-D", "-e", "-f", folder / "sshd_config", f"-oListenAddress={host.ip}"]
            serve(host, folder, f"sshd-{name}", ["/usr/sbin/sshd", *options, *sshd_options])
        for name in self.names:
            logged(folder, f"sshd-{name}", "Server listening")


class Slurm:
    """munged and slurmctld on `head`, and a slurmd on each host. `env` leads Slurm's commands."""

    def __init__(self, head, hosts, folder, node="CPUs=1", settings="SelectType=select/linear"):
        self.names = [host.name for host in hosts]
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}
        self._head = head
        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
        # --force, because a private folder keeps other users from the socket.
        options += ["--foreground", "--force", f"--origin={head.ip}", "--group-update-time=-1"]
        serve(head, folder, "munged", ["munged", *options])
        nodes = "\n".join(
            f"NodeName={name} NodeAddr={host.ip} {node} RealMemory=100"
            for name, host in zip(self.names, hosts, strict=True)
        )
        (folder / "slurm.conf").write_text(
            f"""
            ClusterName=test
            SlurmctldHost={head.name}({head.ip})
            AuthInfo=socket={folder}/munge.socket
            StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool-%n
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/slurmd-%n.pid
            MailProg=/bin/true
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            {settings}
            SlurmdParameters=config_overrides
            SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
            KillWait=2
            MessageTimeout=5
            {nodes}
            PartitionName=main Nodes=ALL Default=YES State=UP
            """
        )
        eventually((folder / "munge.socket").exists, "munged")
        serve(head, folder, "slurmctld", ["slurmctld", "-D"], self.env)
        logged(folder, "slurmctld", "Running as primary controller")
        for name, host in zip(self.names, hosts, strict=True):
            serve(host, folder, f"slurmd-{name}", ["slurmd", "-D", "-N", name], self.env)
        self.wait_until_idle()

    def run(self, *command):
        process = self._head.popen(
            command, env=os.environ | self.env, stdout=subprocess.PIPE, text=True
        )
        output, _ = process.communicate(timeout=60)
        assert process.returncode == 0, command
        return output.strip()

    def wait_until_idle(self):
        eventually(lambda: self.run("sinfo", "--noheader", "--format=%T") == "idle", "idle nodes")
