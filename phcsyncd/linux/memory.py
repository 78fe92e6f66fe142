"""Whether this process may still take the memory that a large library needs."""

import mmap

#: More than the largest library that we load, which is NumPy's OpenBLAS.
_AMPLE_BYTES = 64 << 20


def check_room() -> None:
    """Raise OSError if not. Ask before importing NumPy, which may crash if it runs short."""
    mmap.mmap(-1, _AMPLE_BYTES, mmap.MAP_PRIVATE).close()
