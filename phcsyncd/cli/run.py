import signal

import click

from phcsyncd.cli.options import runtime_dir_option, state_dir_option


@click.command("run")
@click.option("--config", "config_path", metavar="FILE", help="With none, serve all that is found.")
@click.option(
    "--metrics",
    metavar="HOST:PORT|off",
    help="Where Prometheus may scrape. [the config's, or 127.0.0.1:19588]",
)
@runtime_dir_option
@state_dir_option
def command(config_path: str | None, metrics: str | None, runtime_dir: str, state_dir: str) -> None:
    """Run the daemon. SIGHUP reloads its config."""
    # Before the slow imports.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP, signal.SIGTERM])
    from phcsyncd.daemon.config.schema import parse_address
    from phcsyncd.daemon.main import Invocation, run

    try:
        parse_address(metrics or "off")
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--metrics") from None
    run(Invocation(config_path, runtime_dir, state_dir, metrics))
