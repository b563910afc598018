"""The names that the manual offers to programs. `python -m tests.releases.surface` prints today's."""

import dataclasses
import inspect
import json
import re
import tempfile
from pathlib import Path

import typer
from fastapi.routing import iter_route_contexts

from authsrv import cli, guard
from authsrv.guard import testing
from authsrv.server.core.instance import open_instance
from authsrv.server.core.settings import Settings
from authsrv.server.manage.system import configuration
from authsrv.server.web.app import App

_PAGE = re.compile(r"\w+ /(account|admin(?!/api/)|sign-in/|static/|logos/)")
_NOT_IN_THE_MANUAL = re.compile(
    r"\._[a-z]|Caller\.(__init__|from_claims)|report_startup|UnreachableError\."
    r"|(Guard|Verifier)\.tokens|NoConnectionError\.(code|link|ends_with)"
)


def is_in_the_manual(part, name):
    """Templates, columns, the forms of pages and the guard's helpers may change freely."""
    if part == "routes":
        return not _PAGE.match(name)
    if part == "exports":
        return not _NOT_IN_THE_MANUAL.search(name)
    return part in ("settings", "commands", "configuration keys")


def commands(command=None, path="authsrv"):
    """Each command, the position of each of its arguments, and each spelling of each of its options."""
    command = command or typer.main.get_command(cli.app)
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    found = [path]
    found += [f"{path} <argument {position}>" for position in range(len(arguments))]
    for option in options:
        value = "" if option.is_flag else " VALUE..." if option.multiple else " VALUE"
        found += [f"{path} {spelling}{value}" for spelling in (*option.opts, *option.secondary_opts)]
    for name in command.list_commands(None) if hasattr(command, "list_commands") else ():
        found += commands(command.get_command(None, name), f"{path} {name}")
    return found


def routes():
    with tempfile.TemporaryDirectory() as folder, open_instance(Settings(data_dir=Path(folder))) as instance:
        served = iter_route_contexts(App(instance).routes.routes)
        return [f"{method} {route.path}" for route in served for method in route.methods]


def configuration_keys():
    schema = configuration.schema()
    found = []
    for table, described in schema["properties"].items():
        reference = described.get("items") or described["anyOf"][0]
        keys = schema["$defs"][reference["$ref"].rpartition("/")[2]]["properties"]
        found += [f"{table}.{key}" for key in keys]
    return found


def parameters(name, function):
    """Each parameter with its default, and with its position unless it is keyword-only."""
    found = [name]
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{position}: "
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        found.append(f"{name}({place}{parameter.name}{default})")
    return found


def members(cls):
    """With those that it inherits from a class of ours."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("authsrv")]
    return {name: value for base in ours for name, value in vars(base).items()}


def exports():
    found = []
    for module in (guard, testing):
        for name in module.__all__:
            exported = getattr(module, name)
            path = f"{module.__name__}.{name}"
            if inspect.isfunction(exported):
                found += parameters(path, exported)
                continue
            found.append(path)
            if dataclasses.is_dataclass(exported):
                found += [f"{path}.{field.name}" for field in dataclasses.fields(exported)]
            for member, value in members(exported).items():
                is_public = not member.startswith("_") or member in ("__init__", "__call__", "__enter__")
                if is_public and inspect.isfunction(value):
                    found += parameters(f"{path}.{member}", value)
                elif is_public:
                    found.append(f"{path}.{member}")
    return found


def surface():
    parts = {
        "settings": Settings.model_fields,
        "commands": commands(),
        "routes": routes(),
        "configuration keys": configuration_keys(),
        "exports": exports(),
    }
    return {part: sorted({name for name in names if is_in_the_manual(part, name)}) for part, names in parts.items()}


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
