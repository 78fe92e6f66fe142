"""Keeps each timeline with its device while names pass from one device to another.

A timeline belongs to the counter that its header identifies, and its name is only the way to find
it. When names change, the file is moved and not replaced, so its readers notice nothing.

Every move goes through *parking*, which is a hidden name that is made from the identity. Swaps and
chains of renames then need no particular order, and a crash between two moves loses no file. A
device whose name was taken while it was absent stays parked until it returns.

Each file lists the names that it has had, so that the history can tell which of its segments are
already recorded under another name.
"""

import contextlib
import os
from collections.abc import Container, Mapping

from phcsyncd import locations
from phcsyncd.files import remove
from phcsyncd.shm import layout
from phcsyncd.shm.files import open_regular, read_header, retire

#: The list of names lies in the unused part of the header's page, as words with spaces between.
_NAMES_OFFSET, _NAMES_BYTES = layout.CHECKPOINT_OFFSET // 2, layout.CHECKPOINT_OFFSET // 2
#: The list keeps the first name and the latest ones. This many of the longest names fit.
_MAX_NAMES = _NAMES_BYTES // 64


def identity_at(path: str) -> str:
    """Return the identity in the timeline at `path`, or "" if that is a link or no timeline."""
    header = read_header(path)
    return header.identity.decode(errors="replace") if header else ""


def parked_path(folder: str, identity: str) -> str:
    """Return where a counter's timeline is kept while it has no name."""
    return os.path.join(folder, f".{identity.replace('/', '+')}.parked")


def chosen_names_path(runtime_dir: str) -> str:
    """Return the path of the list of names that readers do not compare with sysfs."""
    return os.path.join(runtime_dir, "chosen-names")


def sysfs_note_path(runtime_dir: str) -> str:
    """Return the path of the file that gives readers the daemon's $SYSFS_PATH."""
    return os.path.join(runtime_dir, "sysfs-path")


def names_of(fd: int) -> tuple[str, ...]:
    """Return the names that an open timeline has had, or none if it has never been moved."""
    text = os.pread(fd, _NAMES_BYTES, _NAMES_OFFSET).rstrip(b"\0").decode(errors="replace")
    return tuple(filter(locations.CLOCK_NAME.fullmatch, text.split()))


def assign(folder: str, wanted: Mapping[str, str], fixed: Container[str]) -> dict[str, str]:
    """Give each name in `wanted` the timeline of the identity that it maps to, if there is one.

    The timelines named in `fixed` are in use, and are left alone. Returns the new name of each file
    that was moved, by its old name, with "" for a file that is now parked or retired.
    """
    holders = {
        name: identity
        for name in locations.clock_names(folder)
        if name not in fixed and (identity := identity_at(os.path.join(folder, name)))
    }
    lacking = {name: own for name, own in wanted.items() if holders.get(name) != own}
    moves, parked = {}, {}
    for name, identity in holders.items():
        is_device = bool(locations.split_identity(identity))
        is_needed = is_device and identity in lacking.values() and identity not in parked
        if name in lacking or (is_needed and name not in wanted):
            moves[name], path = "", os.path.join(folder, name)
            if is_device:
                parked[identity] = name
                _move(path, parked_path(folder, identity), name)
            else:
                retire(path)
    for name, identity in lacking.items():
        if identity_at(path := parked_path(folder, identity)):
            _move(path, os.path.join(folder, name), name)
            if identity in parked:
                moves[parked[identity]] = name
    return moves


def _move(path: str, new_path: str, name: str) -> None:
    """Add `name` to a timeline's list, and move the file. A file in its way is retired."""
    with open(path, "r+b", buffering=0, opener=open_regular) as file:
        first, *later = *names_of(file.fileno()), name
        later = [each for each in later if each != name] + [name] * (name != first)
        text = " ".join([first, *later[1 - _MAX_NAMES :]])
        os.pwrite(file.fileno(), text.encode().ljust(_NAMES_BYTES, b"\0"), _NAMES_OFFSET)
    retire(new_path)
    os.rename(path, new_path)


def read_links(folder: str) -> dict[str, str]:
    """Return the name that each link in the folder leads to, by the link's name."""
    paths = {name: os.path.join(folder, name) for name in locations.clock_names(folder)}
    return {
        name: os.path.basename(os.path.realpath(path))
        for name, path in paths.items()
        if os.path.islink(path)
    }


def write_links(folder: str, links: Mapping[str, str]) -> None:
    """Make the folder's links exactly these. A link never replaces a file."""
    found = read_links(folder)
    for link, name in found.items():
        if links.get(link) != name:
            remove(os.path.join(folder, link))
    for link, name in links.items():
        if found.get(link) != name:
            with contextlib.suppress(FileExistsError):
                os.symlink(name, os.path.join(folder, link))
