"""Prints, as JSON, the commands and the Python names of whichever phcsyncd it imports.

Each thing `offers` facts that a program may rely on, and `demands` arguments that it must give.
A later release may offer more, and demand less.
"""

import inspect
import json
import re

import click

import phcsyncd
import phcsyncd.cli

PROTOCOLS = re.compile(r"__(len|getitem|iter|eq|hash|await|a?enter|a?exit)__")


def commands(command, path):
    offers, demands, position = [], [], 0
    for parameter in command.params:
        about = parameter.to_info_dict()
        names = [*parameter.opts, *parameter.secondary_opts]
        if isinstance(parameter, click.Argument):
            names, position = [f"argument {position}"], position + 1
        for name in names:
            takes = "nothing" if about.get("is_flag") else about["type"]["param_type"]
            offers += [f"{name} takes {takes}"]
            offers += [f"{name} may be {choice}" for choice in about["type"].get("choices", ())]
            offers += [f"{name} may repeat"] * (parameter.multiple or parameter.nargs == -1)
            if about["default"] and isinstance(about["default"], str | int | float):
                offers += [f"{name} is {about['default']} by default"]
        demands += names[:1] * parameter.required
    yield path, {"offers": offers, "demands": demands}
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


def signature(function):
    offers, demands = ["awaited" if inspect.iscoroutinefunction(function) else "called"], []
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # one written in C may have none
        parameters = ()
    for position, parameter in enumerate(parameters):
        name, kind = parameter.name, parameter.kind
        if kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            offers.append(f"{name} at {position}")
        if kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            offers.append(f"{name} by keyword")
        if parameter.default is not parameter.empty:
            offers.append(f"{name} is {parameter.default!r} by default")
        elif kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            demands.append(name)
    return {"offers": offers, "demands": demands}


def names(thing, path):
    if inspect.isclass(thing):
        about = signature(thing)
        known = [b for b in thing.__mro__ if b.__name__ in phcsyncd.__all__ or is_standard(b)]
        about["offers"] += [f"is a {base.__name__}" for base in known]
        yield path, about
        members = [*dir(thing), *getattr(thing, "__members__", ())]
        for name in {n for n in members if not n.startswith("_") or PROTOCOLS.match(n)}:
            yield from names(getattr(thing, name), f"{path}.{name}")
    elif callable(thing):
        yield path, signature(thing)
    else:
        value = int(thing) if isinstance(thing, int) else None
        yield path, {"offers": [f"is {value}"], "demands": []}


def is_standard(kind):
    return not kind.__module__.startswith("phcsyncd")


[group] = [thing for thing in vars(phcsyncd.cli).values() if isinstance(thing, click.Group)]
surface = dict(commands(group, "phcsyncd"))
for public in phcsyncd.__all__:
    surface |= names(getattr(phcsyncd, public), f"phcsyncd.{public}")
print(json.dumps({"file": phcsyncd.__file__, "surface": surface}))
