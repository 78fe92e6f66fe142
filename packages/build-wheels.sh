#!/bin/bash
# Builds the manylinux wheels from an sdist, cross-compiling with Zig.
# Usage: build-wheels.sh PYTHON SDIST    PYTHON has the `packaging` extra.
# Leaves a wheel for each architecture beside the sdist. They use Python's stable ABI, so one serves
# every Python from 3.11.
set -euo pipefail
python=$(realpath --no-symlinks "$1") sdist=$2
glibc=2.17    # manylinux2014

# The headers of some later Pythons leave out reference counts that 3.11 needs, even under the stable ABI.
"$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11) and
    "wheels are built with Python 3.11: make clean wheels PYTHON=python3.11")'

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for arch in x86_64 aarch64; do
    mkdir "$work/$arch"
    tar -xf "$sdist" -C "$work/$arch" --strip-components=1
    # Debian's pyconfig.h includes the target's own. For the stable ABI, the host's is as good.
    mkdir -p "$work/include/$arch-linux-gnu"
    ln -s "/usr/include/$(uname -m)-linux-gnu/python3.11" "$work/include/$arch-linux-gnu/"
    cc="$python -m ziglang cc -target $arch-linux-gnu.$glibc"
    # Zig's runtime can't say whether the processor has AVX2, so GCC's runtime is linked in for that.
    libgcc=$([[ $arch != x86_64 ]] || x86_64-linux-gnu-gcc -print-libgcc-file-name)
    CC=$cc LDSHARED="$cc -shared -s $libgcc" CFLAGS="-DNDEBUG -fwrapv -I$work/include" \
        _PYTHON_HOST_PLATFORM=manylinux_${glibc/./_}_$arch \
        "$python" -m build --wheel --outdir "$work" "$work/$arch"
done
install -v -m644 -t "$(dirname "$sdist")" "$work"/*.whl
