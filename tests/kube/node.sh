#!/bin/sh
# Runs containerd and a kubelet, on a `Machine`, from the folder that holds their configuration.
# The arguments are new, empty cgroups: one in each hierarchy.
set -eu

if [ $# -gt 0 ]; then
    for group; do echo $$ >"$group/cgroup.procs"; done
    exec unshare --cgroup --ipc "$0"
fi

# From here, those cgroups look like the roots, so pods are made inside them.
if [ "$(cat /proc/self/cgroup)" = 0::/ ]; then
    mount -t tmpfs none /sys/fs/cgroup
    mount -t cgroup2 none /sys/fs/cgroup
    mkdir /sys/fs/cgroup/daemons
    echo $$ >/sys/fs/cgroup/daemons/cgroup.procs
else
    mount -t tmpfs none /sys/fs/cgroup
    while IFS=: read -r _ controllers _; do
        folder=${controllers#name=}
        folder=/sys/fs/cgroup/${folder:-unified}
        mkdir "$folder"
        case $controllers in
        "") mount -t cgroup2 none "$folder" ;;
        name=*) mount -t cgroup -o "none,$controllers" none "$folder" ;;
        *) mount -t cgroup -o "$controllers" none "$folder" ;;
        esac
    done </proc/self/cgroup
fi

# These settings are the whole machine's, and a kubelet wants its own values in some. So none can be
# written from here, and the kubelet reads files that already say what it wants.
for part in fs kernel vm; do
    mount --bind -o ro "/proc/sys/$part" "/proc/sys/$part"
done
for setting in $(cd sysctl && find . -type f); do
    mount --bind "sysctl/$setting" "/proc/sys/$setting"
done

# The daemons have these paths built in.
for folder in run var/lib var/log; do
    mkdir -p "root/$folder"
    mount --bind "root/$folder" "/$folder"
done
mount --make-rshared /

containerd --config containerd.toml &
until [ -S /run/containerd/containerd.sock ]; do
    kill -0 $!
    sleep 0.1
done
ctr --namespace k8s.io images import image.tar
exec kubelet --config kubelet.json --kubeconfig admin.json --node-ip "$NODE_IP"
