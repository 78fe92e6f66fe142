"""Lists the sources of UTC. A new source is one module, and one line here."""

from phcsyncd.utc import chrony, ena, ptp4l, sfptpd, timesyncd

#: The value of [utc] source that finds the source by itself.
AUTO = "auto"
#: The sources by name, in the order in which `auto` asks them.
SOURCES = {
    source.name: source
    for source in (
        chrony.SOURCE,
        ptp4l.SOURCE,
        sfptpd.SOURCE,
        ena.SOURCE,
        timesyncd.SOURCE,
    )
}
#: The source that `auto` means if the config gives an address.
DEFAULT_SOURCE = chrony.SOURCE

_COMMON_ASSUMPTIONS = (
    "The reference tells the truth about UTC, and about its own error.",
    "The reference smears or ignores a leap second only if `smeared = true` says so, or within a "
    "day of one that the system's table lists or the source announces.",
    "The host was not paused or moved to another machine between two polls.",
)


def assumptions(source: str) -> tuple[str, ...]:
    """Return what a bound from the named source rests on, as whole sentences.

    A name that this release does not know gives only what every bound assumes.
    """
    own = SOURCES[source].assumptions if source in SOURCES else ()
    return (*own, *_COMMON_ASSUMPTIONS)
