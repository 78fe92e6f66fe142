import click

from phcsyncd.cli.show import say
from phcsyncd.errors import printable


@click.command("check-config")
@click.argument("path", metavar="FILE")
def command(path: str) -> None:
    """Check a config file, and show what it means."""
    from phcsyncd.config.load import load_config

    config = load_config(path)
    say(f"{printable(path)} is valid")
    for key, value in config.model_dump(exclude={"clock"}).items():
        say(f"  {key} = {value:04o}" if key == "socket_mode" else f"  {key} = {_plain(value)}")
    for clock in config.clock:
        keys = clock.model_dump(exclude={"name"}, exclude_unset=True)
        say(f"  clock {clock.name}: " + ", ".join(f"{key} = {_plain(keys[key])}" for key in keys))
    if not config.clock:
        say("  clocks: all that are discovered, and cpu")


def _plain(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()  # as TOML spells it
    return f"{value:g}" if isinstance(value, float) else value
