#!/bin/bash
# Usage: build-arm-python.sh OUTDIR
# Unpacks Debian 12's Python for 64-bit Arm in OUTDIR/tree, for `qemu-aarch64 -L OUTDIR/tree`.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
mkdir -p "$1"
"$here/bootstrap.sh" --variant=extract --arch=arm64 --include=python3 bookworm "$1/tree"
