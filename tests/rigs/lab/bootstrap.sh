#!/bin/bash
# Usage: bootstrap.sh MMDEBSTRAP-ARGUMENTS...
# In namespaces of its own, package scripts see none of the host's processes, and a build that is
# cut short does not leave the host's /dev/shm mounted in a tree that the next one deletes.
exec unshare --pid --kill-child --mount-proc --uts --ipc \
    mmdebstrap --quiet --dpkgopt=force-unsafe-io "$@"
