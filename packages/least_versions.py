"""Prints a pin for the least version of each package that pyproject.toml lets users have.

`make test-least` installs these pins. The extras for developers are left out.
"""

import re
import sys
import tomllib
from pathlib import Path

_FOR_DEVELOPERS = ("dev", "packaging")


def least_versions(project_text: str) -> list[str]:
    """Return the pins for the dependencies and the extras. Each must state a lower bound."""
    project = tomllib.loads(project_text)["project"]
    extras = project["optional-dependencies"]
    groups = [project["dependencies"], *(extras[e] for e in extras if e not in _FOR_DEVELOPERS)]
    pins = set()
    for requirement in (each for group in groups for each in group):
        if not (found := re.fullmatch(r"([^<>=;]+)>=([^,;]+)[^;]*(;.*)?", requirement)):
            sys.exit(f"{requirement} has no lower bound; write it as NAME>=VERSION")
        pins.add(f"{found[1]}=={found[2]}{found[3] or ''}")
    return sorted(pins)


if __name__ == "__main__":
    print(*least_versions((Path(__file__).parents[1] / "pyproject.toml").read_text()), sep="\n")
