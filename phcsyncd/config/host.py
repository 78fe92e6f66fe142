"""What the host is called in its history, if the config does not say."""

import os

from phcsyncd.errors import Error
from phcsyncd.places import UNSET_HOST, as_host, fits_host

VARIABLE = "PHCSYNCD_HOST"


def default_host() -> str:
    if given := os.environ.get(VARIABLE):
        try:
            return as_host(given)
        except ValueError as error:
            raise Error(f"{VARIABLE} = {given!r:.64}: {error}") from None
    return host_from(os.uname().nodename)


def host_from(nodename: str) -> str:
    """The kernel takes any 64 bytes for a name, and the daemon must start with all of them."""
    return as_host("".join(c if fits_host(c) else "_" for c in nodename) or UNSET_HOST)
