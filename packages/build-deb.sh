#!/bin/bash
# Builds the Debian package from an sdist, with the files in packages/debian.
# Usage: build-deb.sh PYTHON SDIST RELEASE    PYTHON has the `packaging` extra; RELEASE is 12 or 13.
# Leaves the package beside the sdist. DEBFULLNAME and DEBEMAIL name its maintainer.
set -euo pipefail
PYTHON=$(realpath --no-symlinks "$1") sdist=$(realpath "$2") release=$3
umask 022

case $release in
12) SUITE=bookworm MINOR=11 ;;
13) SUITE=trixie MINOR=13 ;;
*) echo "there is no package for Debian $release; give 12 or 13" >&2 && exit 2 ;;
esac
# The package is compiled against this host's Python and C library, so it runs on none that is older.
"$PYTHON" -c "import sys; sys.exit(sys.version_info.minor > $MINOR and
    'this Python is later than that of Debian $release: build it there, or only make deb13')"
if ! command -v dh > /dev/null; then
    echo "debhelper is missing: apt-get install debhelper libzstd-dev mmdebstrap" >&2 && exit 1
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
name=$(basename "$sdist" .tar.gz)
version=${name#phcsyncd-}
maintainer="${DEBFULLNAME:-phcsyncd maintainers} <${DEBEMAIL:-maintainers@phcsyncd.invalid}>"
tar -xf "$sdist" -C "$work"
cd "$work/$name"
cp -r packages/debian .
echo "Maintainer: $maintainer" | sed -i '/^Source:/r /dev/stdin' debian/control
cat > debian/changelog <<END
phcsyncd ($version+deb$release) $SUITE; urgency=medium

  * Release $version. See CHANGELOG.md.

 -- $maintainer  $(date -R ${SOURCE_DATE_EPOCH:+--date "@$SOURCE_DATE_EPOCH"})
END
export PYTHON SUITE MINOR
MAKEFLAGS='' dpkg-buildpackage --build=binary --no-sign --no-pre-clean --ignore-builtin-builddeps
install -v -m644 -t "$(dirname "$sdist")" "$work"/*.deb
