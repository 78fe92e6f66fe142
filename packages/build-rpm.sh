#!/bin/bash
# Builds the RPM packages for RHEL 9 from an sdist, with the files in packages/rpm.
# Usage: build-rpm.sh PYTHON SDIST    PYTHON has the `packaging` extra.
# Leaves phcsyncd and libphcsync1 beside the sdist. RPM_PACKAGER names their packager, as "NAME <ADDRESS>".
set -euo pipefail
python=$(realpath --no-symlinks "$1") sdist=$(realpath "$2")
glibc=2.34
umask 022

# The extensions run on no Python older than their headers, as build-wheels.sh explains.
case $("$python" -V) in
"Python 3.11."*) pythons="3.12 3.11" needs="(python3.12 or python3.11)" ;;
"Python 3.12."*) pythons=3.12 needs=python3.12 ;;
*) echo "the RPM is built with Python 3.11 or 3.12: make clean rpm PYTHON=python3.11" >&2 && exit 1 ;;
esac
if ! command -v rpmbuild > /dev/null; then
    echo "rpmbuild is missing: dnf install rpm-build, or apt-get install rpm" >&2 && exit 1
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
name=$(basename "$sdist" .tar.gz)
version=${name#phcsyncd-}
packager=${RPM_PACKAGER:-phcsyncd maintainers <maintainers@phcsyncd.invalid>}
tar -xOf "$sdist" "$name/packages/rpm/phcsyncd.spec" > "$work/phcsyncd.spec"
cat >> "$work/phcsyncd.spec" <<END

%changelog
* $(LC_ALL=C date -u ${SOURCE_DATE_EPOCH:+--date "@$SOURCE_DATE_EPOCH"} '+%a %b %d %Y') $packager - $version-1.el9
- Release $version. See CHANGELOG.md.
END
MAKEFLAGS='' rpmbuild -bb --define "_topdir $work" --define "_sourcedir $(dirname "$sdist")" \
    --define "_rpmdir $work/out" --define "_tmppath $work" --define "packager $packager" \
    --define "release_version $version" --define "builder $python" --define "glibc $glibc" \
    --define "pythons $pythons" --define "needs_python $needs" "$work/phcsyncd.spec"

# The C is linked against this host's glibc, which may be later than RHEL 9's.
newest=$(rpm --query --requires --package "$work"/out/*/*.rpm | grep -Po 'GLIBC_\K[^)]+' | sort -V | tail -1)
if ! printf '%s\n' "$newest" $glibc | sort -VC; then
    echo "the package needs GLIBC_$newest, which RHEL 9 lacks: build it there, or on Debian 12" >&2 && exit 1
fi
install -v -m644 -t "$(dirname "$sdist")" "$work"/out/*/*.rpm
