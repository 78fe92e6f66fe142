"""man_pages.py MANDIR: writes the man pages, from the commands' help and the config's schema."""

import datetime
import inspect
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from phcsyncd import __version__, cli
from phcsyncd.cli.options import EXIT_STATUSES
from phcsyncd.daemon.config.schema import Config

_LIMITS = {
    "minimum": "At least {}.",
    "exclusiveMinimum": "Over {}.",
    "maximum": "At most {}.",
    "maxItems": "Up to {} of them.",
}


def _roff(text: str) -> str:
    """Escape text for roff. Hyphens and quotes stay as typed, because users copy options."""
    marks = {"\\": r"\e", "-": r"\-", "'": r"\(aq", "`": r"\(ga"}
    return r"\&" + " ".join(text.split()).translate(str.maketrans(marks))


def _entry(term: str, text: str) -> list[str]:
    """Return the roff lines of a bold term and its indented description."""
    return [".TP", rf"\fB{_roff(term)}\fR", _roff(text)]


def _page(name: str, section: int, summary: str, body: list[str], others: list[str]) -> str:
    """Return a whole page: the title, NAME, the body, and `others` under SEE ALSO."""
    built_s = int(os.environ.get("SOURCE_DATE_EPOCH", datetime.datetime.now().timestamp()))
    date = datetime.datetime.fromtimestamp(built_s, datetime.UTC).date()
    head = [f'.TH {name.upper()} {section} {date} "phcsyncd {__version__}"', ".nh", ".ad l"]
    head += [".SH NAME", rf"{name} \- {_roff(summary)}"]
    return "\n".join([*head, *body, '.SH "SEE ALSO"', _roff(", ".join(others)), ""])


def _name(context: click.Context) -> str:
    return context.command_path.replace(" ", "-")


def _children(context: click.Context) -> Iterator[click.Context]:
    """Yield a context for each subcommand, if the command is a group."""
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            if command := group.get_command(context, name):
                yield click.Context(command, context, name)


def _command_pages(context: click.Context) -> Iterator[tuple[str, str]]:
    """Yield the path and the text of the page for a command, and for each command under it."""
    command, children = context.command, list(_children(context))
    usage = " ".join(command.collect_usage_pieces(context))
    body = [".SH SYNOPSIS", rf"\fB{_roff(context.command_path)}\fR {_roff(usage)}"]
    body += [".SH DESCRIPTION"]
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        body += [".PP", _roff(paragraph)]
    body += [".SH OPTIONS"]
    for parameter in command.get_params(context):
        if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
            body += _entry(*record)
    if children:
        body += [".SH COMMANDS"]
    for child in children:
        body += _entry(child.info_name or "", child.command.get_short_help_str(200))
        yield from _command_pages(child)
    if context.parent is None:
        body += ['.SH "EXIT STATUS"']
        for status, meaning in EXIT_STATUSES.items():
            body += _entry(str(status), meaning)
    others = [f"{_name(other)}(1)" for other in (context.parent, *children) if other]
    summary = command.get_short_help_str(200).removesuffix(".")
    name = _name(context)
    yield f"man1/{name}.1", _page(name, 1, summary, body, [*others, "phcsyncd.toml(5)"])


def _key(name: str, schema: dict[str, Any]) -> list[str]:
    """Return a config key's entry, with its description, limits and default from its schema."""
    about = schema | schema.get("anyOf", [{}])[0]  # the other choice is to leave it out
    facts = [about["description"]]
    facts += [f"One of {', '.join(about['enum'])}."] if "enum" in about else []
    facts += [text.format(about[limit]) for limit, text in _LIMITS.items() if limit in about]
    if (default := about.get("default")) is not None:
        spelt = f"0{default:o}" if name == "socket_mode" else default
        facts += [f"The default is {json.dumps(spelt)}."]
    return _entry(name, " ".join(facts))


def _config_page() -> tuple[str, str]:
    """Return the path and the text of phcsyncd.toml(5)."""
    schema = Config.model_json_schema()
    keys = schema["properties"]
    tables = {
        "[[clock]]": ("ClockConfig", keys.pop("clock")),
        "[utc]": ("UtcConfig", keys.pop("utc")),
    }
    body = [".SH DESCRIPTION", _roff(Config.__doc__ or ""), ".SH KEYS"]
    body += [line for key in keys.items() for line in _key(*key)]
    for heading, (model, about) in tables.items():
        body += [f".SH {heading}", _roff(about["description"])]
        body += [
            line for key in schema["$defs"][model]["properties"].items() for line in _key(*key)
        ]
    others = ["phcsyncd(1)", "phcsyncd-run(1)", "phcsyncd-check-config(1)"]
    return "man5/phcsyncd.toml.5", _page("phcsyncd.toml", 5, "phcsyncd's config", body, others)


def main(folder: str) -> None:
    """Write every page under `folder`, in man1/ and man5/."""
    root = click.Context(cli._group, None, "phcsyncd", **cli._group.context_settings)  # noqa: SLF001
    for name, text in (*_command_pages(root), _config_page()):
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "ascii")


if __name__ == "__main__":
    main(*sys.argv[1:])
