# build-rpm.sh builds this. It appends the changelog, and defines release_version, builder (a
# Python), glibc, pythons (the versions to serve, best first) and needs_python.
#
# Debian's rpmbuild must give the same package as RHEL's, so no distribution's macros are used.

%global home /usr/lib64/phcsyncd
%global units phcsyncd.socket phcsyncd.service

%global _binary_payload w6.xzdio
%global _build_id_links none
%global debug_package %{nil}
# RHEL's own steps would compile the module for its python3, which is 3.9.
%global __os_install_post %{nil}
%global __provides_exclude_from ^%{home}/
%global __requires_exclude ^(python|/usr/bin/pkg-config)

# This gives the module to each Python that the host has, and compiles it, as the service can't
# write bytecode. The build does neither: it has one Python, and the host may have the other.
%global register_module %{expand:
for version in %{pythons}; do
    [ -x /usr/bin/python$version ] || continue
    umask 022
    echo %{home}/modules > /usr/lib64/python$version/site-packages/phcsyncd.pth
    /usr/bin/python$version -I -m compileall -q %{home} || :
done}

# A restart with a bad config would turn a running daemon into none.
%global restart_daemon %{expand:
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    if /usr/bin/phcsyncd check-config /etc/phcsyncd.toml > /dev/null; then
        systemctl try-restart phcsyncd.service || :
    elif systemctl --quiet is-active phcsyncd.service; then
        echo "phcsyncd: the old daemon is left running. Fix the config, then: systemctl restart phcsyncd" >&2
    fi
fi}

Name:           phcsyncd
Version:        %{release_version}
Release:        1.el9
Summary:        Converts NIC time stamps to wall-clock time, with an error bound
# rpmbuild insists on this tag. No licence has been chosen, and this is SPDX's word for no statement.
License:        NOASSERTION
Group:          System Environment/Daemons
Source0:        phcsyncd-%{version}.tar.gz
ExclusiveArch:  x86_64 aarch64

Requires:       %{needs_python}
Requires:       libphcsync1%{?_isa} = %{version}-%{release}
Requires:       systemd
Recommends:     tzdata
Requires(post): coreutils, findutils, grep, systemd
Requires(preun): coreutils, findutils, systemd

%description
RDMA NICs stamp completions in raw cycles. This daemon follows each NIC's
counter, and converts stamps to the system clock or UTC, at once or from its
history. It only observes, and never steers a clock.

It has the daemon and its commands, the Python module and the C header.

%package -n libphcsync1
Summary:        Reader library for phcsyncd
Group:          System Environment/Libraries

%description -n libphcsync1
The shared library with which programs convert NIC time stamps, from the shared
memory that phcsyncd publishes. Its header is in the package phcsyncd.

%prep
%setup -q

%build
export CFLAGS="-O3 -DNDEBUG -fwrapv -D_FORTIFY_SOURCE=2 -fstack-protector-strong -fstack-clash-protection"
export LDFLAGS="-s -Wl,-z,relro,-z,now,--hash-style=both"
"%{builder}" -m build --wheel --outdir build/wheel
make library

%install
packages/bundle.sh "%{builder}" build/wheel/*.whl %{buildroot}%{home}/modules %{buildroot}%{home}/vendor \
    %{glibc} %{pythons}
find %{buildroot}%{home}/vendor -name '*.so' -exec strip --strip-unneeded {} +
find %{buildroot}%{home}/vendor -name '*.py' -exec sed -i '1{/^#!/d}' {} +
sed 's/@PYTHONS@/%{pythons}/' packages/rpm/command | install -D -m755 /dev/stdin %{buildroot}/usr/bin/phcsyncd
make install-package-files DESTDIR=%{buildroot} PREFIX=/usr LIBDIR=/usr/lib64 INSTALLED="%{builder}"
chmod 755 %{buildroot}/usr/lib64/libphcsync.so.1
gzip -9n %{buildroot}/usr/share/man/man?/*

manual=%{buildroot}/usr/share/doc/phcsyncd
mkdir -p $manual
cp -r README.md CHANGELOG.md docs examples $manual
# So that the manual's links lead somewhere.
ln -sr %{buildroot}/usr/share/phcsyncd $manual/config
ln -sr %{buildroot}%{home}/modules/phcsyncd $manual/phcsyncd

%post -n libphcsync1 -p /sbin/ldconfig

%postun -n libphcsync1 -p /sbin/ldconfig

%post
# The package does not own the config, because rpm would rename an edited one at removal.
[ -e /etc/phcsyncd.toml ] || install -m644 /usr/share/phcsyncd/phcsyncd.toml /etc
systemd-sysusers phcsyncd.conf || :
systemd-tmpfiles --create phcsyncd.conf || :
if [ -S /run/udev/control ]; then
    udevadm control --reload || :
    udevadm trigger --action=add --subsystem-match=ptp --settle || :
fi
if [ "$1" -eq 1 ]; then
    # As is RHEL's custom, the host's presets decide, unless the units of `make install` were enabled.
    action=preset
    if systemctl --quiet is-enabled phcsyncd.service 2> /dev/null; then action=enable; fi
    /usr/share/phcsyncd/take-over.sh || :
    systemctl --quiet --no-reload $action %{units} || :
fi

%preun
if [ "$1" -eq 0 ]; then
    systemctl --quiet --no-reload disable %{units} || :
    if [ -d /run/systemd/system ]; then systemctl stop %{units} || :; fi
    rm -f /usr/lib64/python3.*/site-packages/phcsyncd.pth
fi
# Bytecode would keep rpm from removing the old release's folders.
find %{home} -depth \( -name '*.pyc' -o -name __pycache__ \) -delete || :

%postun
if [ "$1" -eq 0 ] && [ -d /run/systemd/system ]; then systemctl daemon-reload || :; fi

# Only now are the old release's files gone.
%posttrans
%{register_module}
%{restart_daemon}

# A Python may be installed later. In an upgrade of this package, the step is left to the end.
%triggerin -- python3.11, python3.12
[ "$1" -eq 1 ] || exit 0
%{register_module}

# One Python may be removed while another stays. A daemon that ran on it could start no sampler.
%triggerpostun -- python3.11, python3.12
[ "$1" -gt 0 ] && [ "$2" -eq 0 ] || exit 0
for version in %{pythons}; do
    [ -x /usr/bin/python$version ] && continue
    rm -f /usr/lib64/python$version/site-packages/phcsyncd.pth
    rmdir /usr/lib64/python$version/site-packages /usr/lib64/python$version 2> /dev/null || :
done
%{restart_daemon}

%files
/usr/bin/phcsyncd
/usr/include/phcsync.h
/usr/include/phcsync/
/usr/lib/systemd/system/phcsyncd.*
/usr/lib/sysusers.d/phcsyncd.conf
/usr/lib/tmpfiles.d/phcsyncd.conf
/usr/lib/udev/rules.d/70-phcsyncd.rules
/usr/lib64/libphcsync.so
/usr/lib64/pkgconfig/libphcsync.pc
%{home}/
/usr/share/bash-completion/completions/phcsyncd
/usr/share/fish/
/usr/share/zsh/
/usr/share/phcsyncd/
/usr/share/pkgconfig/phcsync.pc
%doc /usr/share/doc/phcsyncd/
%doc /usr/share/man/man?/phcsyncd*

%files -n libphcsync1
/usr/lib64/libphcsync.so.1
