"""Every function, argument, flag, parameter and schema of release c7bc735 is still offered."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch
import typer

import repro
from repro.batch import notebooks
from repro.cli.main import app

SURFACE = (Path(__file__).with_name("c7bc735") / "surface.txt").read_text().splitlines()


def takes(function, position, name, optional):
    """A position with no name is one whose name was never public, such as that of ``*args``."""
    prefix = {"Decomposition": "repro.pencil.", "pencil": "repro."}.get(function.partition(".")[0], "")
    first, *rest = (prefix + function).split(".")
    parameters = inspect.signature(pkgutil.resolve_name(f"{first}:{'.'.join(rest)}")).parameters
    if position is not None:
        found = list(parameters.values())[int(position) :][:1]
        return any(p.kind <= p.VAR_POSITIONAL and name in ("", p.name) for p in found)
    found = parameters.get(name)
    by_keyword = found is not None and found.kind in (found.POSITIONAL_OR_KEYWORD, found.KEYWORD_ONLY)
    return by_keyword and (found.default is not found.empty or not optional)


def has_record(name):
    return hasattr(repro.records, name)


def has_command(words, flag):
    command = typer.main.get_command(app)
    for word in words.split():
        if (command := getattr(command, "commands", {}).get(word)) is None:
            return False
    return flag is None or any(flag in (*p.opts, *p.secondary_opts) for p in command.params)


def has_parameter(notebook, name):
    return name in notebooks.find(notebook).parameters


def has_operator_argument(name, kind, position):
    repro.conv1d  # noqa: B018 (the first use of an operation registers the operators)
    arguments = getattr(torch.ops.repro, name).default._schema.arguments
    return [str(each.type) for each in arguments[int(position) :][:1]] == [kind]


CHECKS = {
    r"(\S+) takes (?:at (\d+) ?)?(\w*)(=?)": takes,
    r"repro\.records\.(\w+)": has_record,
    r"repro((?: \w+)*)(?: (--\S+))?": has_command,
    r"(\d\d_\w+) -p (\w+)": has_parameter,
    r"torch\.ops\.repro\.(\w+) (\S+) at (\d+)": has_operator_argument,
}


def offered(line):
    [(check, match)] = [(check, m) for pattern, check in CHECKS.items() if (m := re.fullmatch(pattern, line))]
    return check(*match.groups())


def test_every_line_is_offered():
    assert [line for line in SURFACE if not offered(line)] == []


@pytest.mark.parametrize(
    "line",
    [
        "repro.conv1d takes at 0 weight",
        "repro.conv1d takes input=",
        "repro.conv1d takes colour",
        "repro.records.Colour",
        "repro check --colour",
        "repro bench colour",
        "07_case -p colour",
        "torch.ops.repro.matmul str at 0",
    ],
)
def test_a_line_that_is_not_offered_would_be_noticed(line):
    assert not offered(line)


@pytest.mark.parametrize(
    "name", ["repro.ops:override", "repro.batch.grids:read", "repro.articles.publishing:publish"]
)
def test_the_manuals_other_names(name):
    assert callable(pkgutil.resolve_name(name))
