"""A real Kubernetes of one node, in private namespaces that have no route to anywhere else.

`node` runs the control plane, containerd and the kubelet, and is on the pods' network. `laptop`
reaches the API server's port and nothing more. Every process ends with the tests, however they do.
"""

import contextlib
import json
import os
import resource
import secrets
import subprocess
import time
from pathlib import Path

import urllib3
from cluster.namespaces import Machine

from kube import image

NODE_IP = "10.88.0.1"
SERVICE_IP = (
    "10.96.0.1"  # where pods look for the API server. The node has it, in place of a proxy.
)
LAPTOP_IP = "10.99.0.2"
PATIENCE_S = 180

# What a kubelet insists on. They are not per namespace, so it is shown stand-ins.
KUBELETS_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
_PODS_NETWORK = "10.88.0.0/24"
_CONTROLLERS = "statefulset,garbagecollector,serviceaccount,root-ca-cert-publisher,resourcequota"


def until(check, what):
    """What `check` returns, once that is true."""
    deadline_s = time.monotonic() + PATIENCE_S
    while not (result := check()):
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"waited in vain for {what}")
        time.sleep(0.1)
    return result


class Kubernetes:
    """Its methods are for a thread that is on the node's network, or the laptop's."""

    def __init__(self, programs, folder):
        self.folder = folder
        self.refusal = None  # why no pod can run here
        self._programs = programs
        self._daemons = {}
        self._cgroups = []
        self._ends = contextlib.ExitStack()

    def __enter__(self):
        with self._ends:
            self._ends.callback(self._remove_cgroups)
            self.node = self._ends.enter_context(contextlib.closing(Machine("node")))
            self.laptop = self._ends.enter_context(contextlib.closing(Machine("laptop")))
            self._connect()
            with self.node.entered():
                self._start_control_plane()
                try:
                    self._start_node()
                except (OSError, RuntimeError) as error:
                    self.refusal = f"this machine refuses the kubelet, so no pod can run: {error}"
            self._ends = self._ends.pop_all()
        return self

    def __exit__(self, *_):
        self._ends.close()

    def kubeconfig(self, name, token, server=f"https://{NODE_IP}"):
        cluster = {"server": server, "certificate-authority": str(self.folder / "cert.pem")}
        return self._write(
            f"{name}.json",
            {
                "apiVersion": "v1",
                "kind": "Config",
                "current-context": "test",
                "clusters": [{"name": "test", "cluster": cluster}],
                "users": [{"name": name, "user": {"token": token}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": name}}],
            },
        )

    def ask(self, method, path, body=None, absent_ok=False):
        """As the administrator."""
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body)
        answer = self._pool.request(method, f"https://{NODE_IP}{path}", body=data, headers=headers)
        if answer.status == 404 and absent_ok:
            return None
        assert answer.status < 300, answer.data.decode()
        is_json = "json" in answer.headers.get("Content-Type", "")
        return json.loads(answer.data) if is_json else answer.data.decode()

    def expire_versions(self):
        """As time would: no watch or list can go on from a version that was current before now."""
        for _ in range(2):
            note = {"metadata": {"annotations": {"changed": secrets.token_hex()}}}
            now = self.ask("PATCH", "/api/v1/namespaces/default", note)["metadata"]
        self.node.run(f"{self._programs}/conda/bin/etcdctl compact {now['resourceVersion']}")

    def signal_worker(self, pod, name):
        """From the node, since nothing inside a container can stop its first process."""
        self.node.run(f"""
            for process in $(grep -lsa -- --listen /proc/[0-9]*/cmdline | cut -d/ -f3); do
                if grep -qsaxz HOSTNAME={pod} /proc/$process/environ; then
                    kill -{name} $process
                    found=yes
                fi
            done
            test -n "$found"
        """)

    def _connect(self):
        link = f"name laptop netns {self.node.pid} type veth peer name eth0 netns {self.laptop.pid}"
        enter = ["nsenter", f"--target={self.node.pid}", "--net"]
        subprocess.run([*enter, "ip", "link", "add", *link.split()], env=self._env(), check=True)
        # The bridge would otherwise take a pod's hardware address, and lose it with that pod.
        self.node.run(f"""
            ip link add name pods address 02:00:00:00:88:01 type bridge
            ip addr add {NODE_IP}/24 dev pods
            ip addr add {SERVICE_IP}/32 dev pods
            ip addr add 10.99.0.1/24 dev laptop
            ip link set dev pods up
            ip link set dev laptop up
            nft add table ip wall
            nft add chain ip wall to_node '{{ type filter hook input priority 0; }}'
            nft add rule ip wall to_node iifname laptop tcp dport != 443 drop
            nft add chain ip wall to_pods '{{ type filter hook forward priority 0; }}'
            nft add rule ip wall to_pods iifname laptop drop
            nft add rule ip wall to_pods oifname laptop drop
        """)
        self.laptop.run(f"""
            ip addr add {LAPTOP_IP}/24 dev eth0
            ip link set dev eth0 up
            ip route add {_PODS_NETWORK} via 10.99.0.1
        """)
        # So that no name is asked of anything outside.
        files = {
            "hosts": f"127.0.0.1 localhost\n{NODE_IP} node\n",
            "resolv.conf": "nameserver 127.0.0.1\n",
        }
        for name, text in files.items():
            self.node.run(f"mount --bind {self._write(name, text)} /etc/{name}")

    def _start_control_plane(self):
        self.node.run(f"""
            cd {self.folder}
            openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
                -subj /CN=test -addext subjectAltName=IP:{NODE_IP},IP:{SERVICE_IP} \
                -keyout key.pem -out cert.pem
            openssl ec -in key.pem -pubout -out public.pem
        """)
        self._token = secrets.token_hex(16)
        self._write("tokens.csv", f"{self._token},admin,admin,system:masters\n")
        self.admin = self.kubeconfig("admin", self._token)
        self._pool = urllib3.PoolManager(
            ca_certs=self.folder / "cert.pem", timeout=60, retries=False
        )
        etcd = "http://127.0.0.1:2379"
        self._start(
            f"etcd --data-dir=etcd --listen-client-urls={etcd} --advertise-client-urls={etcd}"
            " --listen-peer-urls=http://127.0.0.1:2380"
        )
        self._start(
            f"kube-apiserver --etcd-servers={etcd} --advertise-address={NODE_IP} --secure-port=443"
            " --tls-cert-file=cert.pem --tls-private-key-file=key.pem --cert-dir=."
            " --token-auth-file=tokens.csv --authorization-mode=RBAC"
            " --service-cluster-ip-range=10.96.0.0/24 --service-account-issuer=https://node"
            " --service-account-key-file=public.pem --service-account-signing-key-file=key.pem"
            " --kubelet-preferred-address-types=InternalIP"
            " --watch-cache-sizes=pods#0"  # so that `expire_versions` applies to them
            # Its controller is not run, and so would never lift the taint of a new node.
            " --disable-admission-plugins=TaintNodesByCondition"
        )
        self._until(self._is_ready, "the API server")
        common = "--kubeconfig=admin.json --leader-elect=false --secure-port=0"
        self._start(f"kube-scheduler {common}")
        self._start(
            f"kube-controller-manager {common} --controllers={_CONTROLLERS} --root-ca-file=cert.pem"
            " --flex-volume-plugin-dir=plugins"
        )
        account = "/api/v1/namespaces/default/serviceaccounts/default"
        self._until(lambda: self.ask("GET", account, absent_ok=True), "the controllers")

    def _is_ready(self):
        with contextlib.suppress(urllib3.exceptions.HTTPError, AssertionError):
            return self.ask("GET", "/readyz")

    def _start_node(self):
        self._configure_containerd()
        for name, value in KUBELETS_SETTINGS.items():
            self._write(f"sysctl/{name}", f"{value}\n")
        self._write(
            "kubelet.json",
            {
                "apiVersion": "kubelet.config.k8s.io/v1beta1",
                "kind": "KubeletConfiguration",
                "address": NODE_IP,
                "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
                "authorization": {"mode": "AlwaysAllow"},
                "clusterDNS": ["127.0.0.1"],
                "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
                "volumePluginDir": str(self.folder / "plugins"),
                # It leaves the machine as it finds it, and asks for no more than the tests have.
                "protectKernelDefaults": True,
                "makeIPTablesUtilChains": False,
                "failSwapOn": False,
                "oomScoreAdj": 0,
                "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
                # It must not react to a disk that others have filled.
                "imageGCHighThresholdPercent": 100,
                "evictionHard": {"memory.available": "1Mi"},
            },
        )
        self._make_cgroups()
        self._start([Path(__file__).with_name("node.sh"), *self._cgroups])
        pods = "/api/v1/namespaces/default/pods"
        spec = {"containers": [{"name": "first", "image": image.IMAGE}], "nodeName": "node"}
        self._until(lambda: self.ask("GET", "/api/v1/nodes/node", absent_ok=True), "the kubelet")
        self.ask("POST", pods, {"metadata": {"name": "first"}, "spec": spec})
        self._until(
            lambda: self.ask("GET", f"{pods}/first")["status"]["phase"] == "Running", "a first pod"
        )

    def _configure_containerd(self):
        (self.folder / "image.tar").write_bytes(image.archive())
        addresses = {"type": "host-local", "subnet": _PODS_NETWORK, "gateway": NODE_IP}
        addresses["routes"] = [{"dst": f"{SERVICE_IP}/32"}, {"dst": f"{LAPTOP_IP}/32"}]
        bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "ipam": addresses}
        self._write(
            "cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
        )
        ctr = self._programs / "debian/usr/bin/ctr"
        spec = json.loads(subprocess.check_output([ctr, "oci", "spec"]))
        del spec["process"]["rlimits"]
        spec["mounts"] += [
            {"type": "bind", "source": path, "destination": path, "options": ["rbind", "ro"]}
            for path in image.MOUNTS
        ]
        # The others would load kernel modules.
        unused = [f"snapshotter.v1.{name}" for name in ("aufs", "btrfs", "devmapper", "zfs")]
        self._write(
            "containerd.toml",
            f"""
            version = 2
            root = "{self.folder}/containerd"
            disabled_plugins = {[f"io.containerd.{name}" for name in (*unused, "internal.v1.opt")]}
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{image.IMAGE}"
            restrict_oom_score_adj = true
            disable_apparmor = true
            [plugins."io.containerd.grpc.v1.cri".cni]
            bin_dir = "{self._programs}/debian/usr/lib/cni"
            conf_dir = "{self.folder}/cni"
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            base_runtime_spec = "{self._write("runtime.json", spec)}"
            """,
        )

    def _make_cgroups(self):
        """Inside our own, so that pods are held to the limits that the tests are."""
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        for _, controllers, path in (line.split(":", 2) for line in lines):
            hierarchy = controllers.removeprefix("name=") or ("unified" if len(lines) > 1 else "")
            ours = Path("/sys/fs/cgroup", hierarchy, path.lstrip("/"))
            (group := ours / f"monarch-test-{os.getpid()}").mkdir()
            self._cgroups.append(group)
            if "cpuset" in controllers:
                for name in ("cpuset.cpus", "cpuset.mems"):
                    (group / name).write_text((ours / name).read_text())

    def _remove_cgroups(self):
        def remove(group):
            with contextlib.suppress(OSError):  # a process may not have been reaped yet
                for folder, _, _ in os.walk(group, topdown=False):
                    os.rmdir(folder)
            return not group.exists()

        for group in self._cgroups:
            until(lambda group=group: remove(group), f"{group} to be empty")

    def _env(self):
        folders = [
            self._programs / part for part in ("conda/bin", "debian/usr/bin", "debian/usr/sbin")
        ]
        path = os.pathsep.join([*map(str, folders), "/usr/sbin", "/usr/bin"])
        return {"PATH": path, "HOME": str(self.folder), "NODE_IP": NODE_IP}

    def _start(self, command):
        words = command.split() if isinstance(command, str) else command
        log = self.folder / f"{Path(words[0]).name}.log"
        with log.open("wb") as output:
            self._daemons[log] = self.node.popen(
                words, self.folder, env=self._env(), stdout=output, stderr=output
            )

    def _until(self, check, what):
        def checked():
            for log, daemon in self._daemons.items():
                if daemon.poll() is not None:
                    raise RuntimeError(f"{log.stem} exited. {log} ends with: {_last_line(log)}")
            return check()

        until(checked, f"{what}; the logs are in {self.folder}")

    def _write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path


def _last_line(log):
    return log.read_text(errors="replace").strip().rpartition("\n")[2]
