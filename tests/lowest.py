"""Print pip constraints that hold each dependency of the server at its lowest allowed version."""

import re
import tomllib
from pathlib import Path


def constraints(pyproject):
    project = tomllib.loads(pyproject.read_text())["project"]
    requirements = project["dependencies"] + project.get("optional-dependencies", {}).get("postgres", [])
    lowest = (re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement).groups() for requirement in requirements)
    return "".join(f"{name}=={version}\n" for name, version in lowest)


if __name__ == "__main__":
    print(constraints(Path(__file__).parents[1] / "pyproject.toml"), end="")
