# Stand-ins for RHEL 9's packages, with which a Debian 12 tree takes the RPMs with no --nodeps.
# They declare what RHEL 9 provides, and make Debian's programs look where RHEL's do.

%global __os_install_post %{nil}
%global glibc 2.2.5 2.3 2.3.2 2.3.3 2.3.4 %(seq -s ' ' -f 2.%%g 4 34)

Name:           el9
Version:        9
Release:        1
Summary:        Stand-in for the base system
License:        NOASSERTION
BuildArch:      noarch
AutoReqProv:    no
Provides:       /bin/sh /sbin/ldconfig coreutils findutils grep systemd rtld(GNU_HASH)
Provides:       libgcc_s.so.1()(64bit) libgcc_s.so.1(GCC_3.0)(64bit) libgcc_s.so.1(GCC_3.3)(64bit)
Provides:       libgcc_s.so.1(GCC_4.2.0)(64bit)
Provides:       %(for library in ld-linux-x86-64.so.2 libc.so.6 libdl.so.2 libm.so.6 libpthread.so.0 librt.so.1; do
    for version in '' $(printf 'GLIBC_%%s ' %{glibc}); do printf '%%s ' "$library($version)(64bit)"; done; done)

%description
%{summary}

%package -n python3.11
Summary:        Stand-in that uses Debian's Python
AutoReqProv:    no

%description -n python3.11
%{summary}

%package -n python3.12
Summary:        Stand-in that uses the Python in /src
AutoReqProv:    no

%description -n python3.12
%{summary}

%install
cd %{buildroot}
mkdir -p etc/ld.so.conf.d usr/bin usr/lib/systemd/system-preset usr/lib/python3/dist-packages \
    usr/lib64/python3.11/site-packages usr/lib64/python3.12/site-packages
echo /usr/lib64 > etc/ld.so.conf.d/el9.conf
echo 'disable *' > usr/lib/systemd/system-preset/99-default-disable.preset
echo "import site; site.addsitedir('/usr/lib64/python3.11/site-packages')" > usr/lib/python3/dist-packages/el9.pth
ln -s /src/python3.12/bin/python3.12 usr/bin

%files
/etc/ld.so.conf.d/el9.conf
/usr/lib/systemd/system-preset/99-default-disable.preset

%files -n python3.11
/usr/lib/python3/dist-packages/el9.pth
/usr/lib64/python3.11/

%files -n python3.12
/usr/bin/python3.12
/usr/lib64/python3.12/
