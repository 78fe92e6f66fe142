"""Refuses an option that is given twice, of which click would drop the first."""

import copy
from collections.abc import Sequence

import click


def refuse_repeats(command: click.Command, name: str | None, arguments: Sequence[str]) -> None:
    """An option before a command's name and the same one after it count together."""
    given: dict[str, list[object]] = {}
    context = click.Context(
        command, info_name=name, resilient_parsing=True, **command.context_settings
    )
    while True:
        values, rest = _every_value(context, arguments)
        for flag, its in values.items():
            first, *later = given[flag] = given.get(flag, []) + its
            for other in (value for value in later if value != first):
                text = f"{flag} is given twice, as {first!r:.64} and {other!r:.64}; give it once"
                raise click.UsageError(text, context)
        group = context.command
        if not (isinstance(group, click.Group) and rest):
            return
        name, *arguments = rest
        if (inner := group.get_command(context, name)) is None:
            return
        context = click.Context(inner, context, name, resilient_parsing=True)


def _every_value(
    context: click.Context, arguments: Sequence[str]
) -> tuple[dict[str, list[object]], list[str]]:
    """Parse as if each option could be repeated. Return its values, and the arguments left."""
    twin = copy.copy(context.command)
    twin.params = list(map(copy.copy, twin.params))
    singles = [
        option
        for option in twin.params
        if isinstance(option, click.Option)
        and not (option.multiple or option.is_flag or option.count)
    ]
    for option in singles:
        option.multiple = True
    values, rest, _ = twin.make_parser(context).parse_args(list(arguments))
    return {max(o.opts, key=len): values[o.name] for o in singles if o.name in values}, rest
