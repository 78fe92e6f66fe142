"""Gives a new output its owner, its group and its permissions.

An output holds what its inputs held, so it must not have readers that they did not have. Anyone may
read it only if anyone may read every input. Its group may read it only if each of the other inputs
is readable by that same group. An output that replaces a file otherwise keeps that file's owner,
group, mode and access control list (ACL).

Only the files' own permissions count, and not those of the folders above them. A pipe says nothing
about the data that it carries, and sets no limit.
"""

import os
import stat
import struct
from collections.abc import Set
from typing import NamedTuple

_ACL = "system.posix_acl_access"
#: An entry of an ACL, which follows a four-byte version: its tag, its permissions and its ID.
_ACL_ENTRY = struct.Struct("<HHI")


class Readers(NamedTuple):
    """The users who may read a file that is not public, apart from its owner."""

    #: The file's group, or None if only the owner may read it.
    gid: int | None
    #: If a file has an ACL, its group's bits apply to all the users and groups in that list.
    acl: bytes = b""


def readers_of(file: str | int, info: os.stat_result) -> Readers | None:
    """Return who may read a file, given its path or descriptor, or None if anyone may."""
    if not info.st_mode & stat.S_IRGRP:
        return Readers(None)
    acl = _acl_of(file)
    is_anyone_denied = any(not bits & os.R_OK for _, bits, _ in _ACL_ENTRY.iter_unpack(acl[4:]))
    is_public = info.st_mode & stat.S_IROTH and not is_anyone_denied
    return None if is_public else Readers(info.st_gid, acl)


def copy_ownership(fd: int, path: str, old: os.stat_result) -> None:
    """Give an open file the owner, group and ACL of the file at `path`, or raise `OSError`."""
    new = os.fstat(fd)
    if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
        os.fchown(fd, old.st_uid, old.st_gid)
    if acl := _acl_of(path):
        os.setxattr(fd, _ACL, acl)
    elif _acl_of(fd):  # it was inherited from the folder
        os.removexattr(fd, _ACL)


def set_mode(file: str | int, mode: int, inputs: Set[Readers]) -> None:
    """Set a file's or a folder's mode, less the bits that would add readers to any input's."""
    info = os.stat(file)
    if inputs:
        mode &= 0o770 if inputs == {Readers(info.st_gid, _acl_of(file))} else 0o700
    if mode != info.st_mode & 0o777:
        os.chmod(file, mode | info.st_mode & stat.S_ISGID)


def without_umask(mode: int) -> int:
    """Return a mode without the bits of the process's umask."""
    os.umask(umask := os.umask(0o077))
    return mode & ~umask


def make_folders(path: str, inputs: Set[Readers]) -> None:
    """Create a folder and its missing parents, with no more readers than the inputs have."""
    if not path or os.path.isdir(path):
        return
    make_folders(os.path.dirname(path), inputs)
    try:
        os.mkdir(path, 0o700 if inputs else 0o777)
    except FileExistsError:  # another command may be filling the same folder
        if not os.path.isdir(path):
            raise
    else:
        if inputs:
            set_mode(path, without_umask(0o777), inputs)


def _acl_of(file: str | int) -> bytes:
    """Return a file's ACL, which is empty if the file or its file system has none."""
    try:
        return os.getxattr(file, _ACL)
    except OSError:
        return b""
