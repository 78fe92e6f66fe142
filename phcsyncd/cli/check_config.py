import click

from phcsyncd.cli.show import say
from phcsyncd.errors import printable


@click.command("check-config")
@click.argument("path", metavar="FILE")
def command(path: str) -> None:
    """Check a config file, and show what it means."""
    from phcsyncd.daemon.config.load import load_config

    config = load_config(path)
    say(f"{printable(path)} is valid")
    for key, value in config.model_dump(exclude={"clock", "utc"}).items():
        say(f"  {key} = {value:04o}" if key == "socket_mode" else f"  {key} = {_plain(value)}")
    for clock in config.clock:
        keys = clock.model_dump(exclude={"name"}, exclude_unset=True)
        say(f"  clock {clock.name}: {_listed(keys)}")
    if not config.clock:
        say("  clocks: all that are discovered, and cpu")
    unfit = set() if config.utc.source == "ptp4l" else {"domain"}
    keys = config.utc.model_dump(exclude=unfit, exclude_none=True)
    keys["history"] = "written" if config.writes_utc_history else "off"
    say(printable(f"  utc: {_listed(keys)}"))


def _listed(keys: dict[str, object]) -> str:
    return ", ".join(f"{key} = {_plain(value)}" for key, value in keys.items())


def _plain(value: object) -> object:
    if value is None:
        return "none"
    if isinstance(value, bool):
        return str(value).lower()  # as TOML spells it
    return f"{value:g}" if isinstance(value, float) else value
