#!/usr/bin/env bash
# install.sh FOLDER: unpacks Kubernetes and containerd there. Nothing is installed on the machine.
set -euo pipefail
command -v micromamba >/dev/null || { echo "make test-kubernetes needs micromamba" >&2; exit 1; }

folder=$(realpath "$1")
rm -rf "$folder/conda" "$folder/debian"
mkdir -p "$folder/debian"
micromamba create --quiet --yes --prefix "$folder/conda" --override-channels --channel conda-forge \
    kubernetes-server=1.34.3 kubernetes-node=1.34.3 etcd

cd "$folder/debian"
download() { apt-get download -qq containerd runc containernetworking-plugins 2>&1; }
download >/dev/null || { apt-get update -qq && download; }
for package in *.deb; do
    dpkg --extract "$package" .
    rm "$package"
done
