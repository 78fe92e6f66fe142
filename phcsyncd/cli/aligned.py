"""`--align`, by which `convert` and `latency` give any host's stamps on one axis."""

import contextlib
from collections.abc import Sequence

import click

from phcsyncd.cli import inputs, show
from phcsyncd.convert.converter import OpenStore, aligned_opener, store_opener
from phcsyncd.convert.window import When
from phcsyncd.errors import Error
from phcsyncd.reader import lookup
from phcsyncd.reader.alignment import AlignedStores

align_option = click.option(
    "--align",
    "align_path",
    metavar="FILE",
    help="Give times on the axis of this output of `align`. It needs no --history.",
)


def clock_files(histories: Sequence[str], align_path: str | None) -> list[str]:
    """Those that no output may replace. Beside an alignment, a history need not even be there."""
    if align_path is None:
        return inputs.history_files(histories)
    files = [align_path]
    for history in histories:
        with contextlib.suppress(Error):
            files += inputs.history_files([history])
    return files


def opener(stores: AlignedStores | None, histories: Sequence[str], runtime_dir: str) -> OpenStore:
    """An alignment comes before any history, and those before the daemon."""
    return aligned_opener(stores) if stores else store_opener(histories, runtime_dir, show.warn)


def open_stores(path: str, to: str, asked: When) -> AlignedStores:
    """Say what its times are, if they are not what a reader would take them for."""
    stores = AlignedStores.open(path, show.warn)
    lookup.check_timescale(stores.heading, to)
    if not stores.has_dates:
        unused = ", so --near, --within, --since and --until are left unused" * asked.is_stated
        show.warn(f"times are {lookup.axis_of(stores.heading)}, and not dates{unused}")
    return stores
