#!/bin/bash
# Unpacks the module and its Python dependencies into a Debian or RPM package's staging tree.
# Usage: bundle.sh PYTHON WHEEL MODULES VENDOR GLIBC VERSION...
#
# The distributions lack some of the commands' dependencies, or have them too old, so these go in
# VENDOR, which only the command imports from. Readers and samplers need none of them, and find the
# module in MODULES. The result runs on glibc GLIBC, such as 2.34, and on each VERSION of Python.
set -euo pipefail
python=$1 wheel=$2 modules=$3 vendor=$4 glibc=$5
shift 5

arch=$(uname -m)
platforms=("--platform=linux_$arch" "--platform=manylinux2014_$arch")
for minor in $(seq 17 "${glibc#2.}"); do platforms+=("--platform=manylinux_2_${minor}_$arch"); done

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
touch "$work/pins"
mkdir -p "$vendor" "$modules"

# An extension's file name says which Python it is for, so several Pythons can share one folder.
# They then share its Python code, and so must get the same release of each dependency.
for version; do
    "$python" -m pip install --quiet --no-compile --ignore-installed --no-warn-conflicts \
        --python-version "$version" "${platforms[@]}" --only-binary :all: \
        --constraint "$work/pins" --target "$work/$version" "$wheel"
    "$python" -m pip list --format freeze --path "$work/$version" > "$work/pins"
    cp -r "$work/$version/." "$vendor"
done

mv "$vendor/phcsyncd" "$vendor"/phcsyncd-*.dist-info "$modules"
rm -r "${vendor:?}/bin" "$modules"/phcsyncd-*.dist-info/{direct_url.json,RECORD}
# A private copy of zlib would get no security updates, and xopen can do without it.
rm -r "$vendor"/zlib_ng*
