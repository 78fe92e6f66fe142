#!/bin/sh
# The Debian and RPM packages run this when they are installed.
# What `make install` put in /usr/local would shadow the package's files, so it is moved aside.
# Its venv stays, as programs may be running from it.
set -e

BACKUP=/var/backups/phcsyncd-make-install

grep -qs '^#!/usr/local/lib/phcsyncd/' /usr/local/bin/phcsyncd || exit 0
mkdir -p $BACKUP
cd /usr/local
for file in include/phcsync.h include/phcsync/*.h share/pkgconfig/phcsync.pc \
    lib*/libphcsync.so lib*/libphcsync.so.1 lib*/pkgconfig/libphcsync.pc \
    lib/systemd/system/phcsyncd.service lib/systemd/system/phcsyncd.socket \
    lib/sysusers.d/phcsyncd.conf lib/tmpfiles.d/phcsyncd.conf lib/udev/rules.d/70-phcsyncd.rules \
    share/bash-completion/completions/phcsyncd share/zsh/site-functions/_phcsyncd \
    share/fish/vendor_completions.d/phcsyncd.fish share/man/man?/phcsyncd* bin/phcsyncd; do
    if [ -e "$file" ] || [ -L "$file" ]; then
        cp -a --parents "$file" $BACKUP
        rm "$file"
    fi
done
rmdir include/phcsync 2> /dev/null || true
find /etc/systemd/system -lname '/usr/local/lib/systemd/system/phcsyncd.*' -delete
echo "phcsyncd: the files of \`make install\` are now in $BACKUP; in open shells, run \`hash -r\`."
echo "phcsyncd: delete /usr/local/lib/phcsyncd once no program of yours uses its Python."
