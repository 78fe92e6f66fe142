#!/bin/bash
# Usage: fetch-kubernetes.sh OUTDIR
# Leaves conda-forge's etcd and Kubernetes in OUTDIR/bin. They are for the guest alone.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
micromamba create --quiet --yes --prefix "$work/env" --channel conda-forge --override-channels \
    kubernetes-{server,node,client}=1.34 etcd
mkdir -p "$1/bin"
cp -L "$work"/env/bin/{etcd,kubectl,kubelet,kube-{apiserver,controller-manager,scheduler}} "$1/bin"
