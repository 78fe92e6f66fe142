#!/bin/bash
# Usage: build-qemu.sh OUTDIR ARCH    ARCH: the guest's, amd64 or arm64
# Unpacks Debian 13's QEMU, as Debian 12's has no igb. OUTDIR/qemu runs it with its own libraries.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
case $2 in
amd64) package=qemu-system-x86 program=qemu-system-x86_64 ;;
arm64) package=qemu-system-arm program=qemu-system-aarch64 ;;
esac
mkdir -p "$1"
"$here/bootstrap.sh" --variant=extract --include="$package" trixie "$1/tree"
install -m755 /dev/stdin "$1/qemu" <<SCRIPT
#!/bin/sh
usr=\$(dirname "\$0")/tree/usr
libraries=\$usr/lib/x86_64-linux-gnu
export QEMU_MODULE_DIR="\$libraries/qemu"
exec "\$libraries/ld-linux-x86-64.so.2" --library-path "\$libraries" "\$usr/bin/$program" \\
    -L "\$usr/share/qemu" -L "\$usr/share/seabios" "\$@"
SCRIPT
