"""torch's private parts are used only in repro/internals, and this torch still has all that is used there.

The list of those parts is read off the source, so a new use is covered with no change here.
"""

import ast
import collections
import functools
import importlib
import inspect
import pkgutil
import re
import sys
import threading
import types
from pathlib import Path

import pytest
import torch

import repro
from repro.internals import patches

PACKAGE = Path(repro.__file__).parent
INTERNALS = sorted((PACKAGE / "internals").glob("*.py"))
MOST_INTERNALS = 8
PYTHON_S_OWN = {*dir(sys), *dir(threading.RLock()), *dir(collections.namedtuple("Empty", ()))}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


class Source:
    """What one file takes from torch."""

    def __init__(self, text):
        self.nodes = list(ast.walk(ast.parse(text)))
        self.imported = {}  # the full name for each local one
        self.modules = set()
        for node in self.nodes:
            if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "torch":
                self.imported |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
            for alias in node.names if isinstance(node, ast.Import) else ():
                if alias.name.split(".")[0] == "torch":
                    self.imported[alias.asname or "torch"] = alias.name if alias.asname else "torch"
                    self.modules.add(alias.name)

    def full_name(self, node):
        """Such as "torch._C._current_graph_task_id", or None if the expression does not start at torch."""
        if isinstance(node, ast.Attribute):
            return (owner := self.full_name(node.value)) and f"{owner}.{node.attr}"
        return self.imported.get(node.id) if isinstance(node, ast.Name) else None

    def names(self):
        return {*self.imported.values(), *self.modules, *filter(None, map(self.full_name, self.nodes))}

    def calls(self):
        calls = [node for node in self.nodes if isinstance(node, ast.Call)]
        return [(name, call) for call in calls if (name := self.full_name(call.func))]

    def attributes(self):
        """The private ones of objects other than ``self``, such as in ``operator._schema``."""
        return {
            node.attr
            for node in self.nodes
            if isinstance(node, ast.Attribute) and is_private(node.attr) and not self.full_name(node)
            if ast.unparse(node.value) not in ("self", "cls", "aten") and node.attr not in PYTHON_S_OWN
        }


@functools.cache
def attributes_in_torch():
    """Those of all of torch's classes that are loaded, and those that their constructors set."""
    classes, found = [object], {*dir(torch.ones(1, requires_grad=True).sin().grad_fn)}
    for each in classes:
        classes += [child for child in type.__subclasses__(each) if child.__base__ is each]
        if str(vars(each).get("__module__", each.__module__)).split(".")[0] == "torch":
            found.update(vars(each))
            if isinstance(init := vars(each).get("__init__"), types.FunctionType):
                found.update(inspect.unwrap(init).__code__.co_names)
    return found


def signatures(function):
    """One for each overload. pybind11 states them in the docstring; for other C functions there are none."""
    if inspect.isclass(function) and type(function).__name__ == "pybind11_type":
        return [
            each.replace(parameters=list(each.parameters.values())[1:])
            for each in signatures(function.__init__)
        ]
    try:
        return [inspect.signature(function)]
    except (TypeError, ValueError):
        lists = re.findall(r"^(?:\d+\. )?\w+\((.*)\) -> ", function.__doc__ or "", re.MULTILINE)
    found = []
    for text in lists:
        while (plain := re.sub(r"\[[^][]*\]|<[^<>]*>|\([^()]*\)", "", text)) != text:
            text = plain
        found.append(
            inspect.signature(eval(f"lambda {re.sub(r'= [^,]*', '=0', re.sub(r':[^,=]*', '', text))}: 0"))
        )
    return found


def accepts(signature, call):
    if any(isinstance(x, ast.Starred) for x in call.args) or any(x.arg is None for x in call.keywords):
        return True
    try:
        signature.bind(*call.args, **{x.arg: x for x in call.keywords})
    except TypeError:
        return False
    return True


def resolve(name):
    """As the source reads it: by attributes, with an import wherever a package lacks one."""
    found = torch
    for part in name.split(".")[1:]:
        if not hasattr(found, part) and hasattr(found, "__path__"):
            importlib.import_module(f"{found.__name__}.{part}")
        found = getattr(found, part)
    return found


def changes(source):
    """What this torch has lost or changed of all that the source uses."""
    lost = set()
    for name in sorted(source.names()):
        try:
            resolve(name)
        except (AttributeError, ImportError):
            lost.add(name)
    needs_cuda = {name for name in lost if re.search("cuda|cudnn|cublas", name) and not torch.version.cuda}
    found = [f"{name} is gone" for name in sorted(lost - needs_cuda)]
    for name, call in source.calls():
        known = [] if name in lost or name.startswith("torch.ops.") else signatures(resolve(name))
        if known and not any(accepts(each, call) for each in known):
            found.append(f"{name} takes {known[0]}, but is called as {ast.unparse(call)}")
    unknown = source.attributes() - attributes_in_torch()
    return found + [f"no class of torch has {name}" for name in sorted(unknown)]


def private_parts(source):
    """Operators such as ``aten._softmax`` are none: the dispatcher states their schemas."""
    names = {name for name in source.names() if not name.startswith("torch.ops.")}
    on_self = (x for x in source.nodes if isinstance(x, ast.Attribute) and ast.unparse(x.value) == "self")
    attributes = (source.attributes() - {x.attr for x in on_self}) & attributes_in_torch()
    return sorted({name for name in names if any(map(is_private, name.split(".")))} | attributes)


@pytest.mark.parametrize("file", INTERNALS, ids=lambda file: file.name)
def test_this_torch_has_all_that_is_used(file):
    assert not changes(Source(file.read_text()))


PATCHES = [each for each in vars(patches).values() if isinstance(each, patches.Patch)]


@pytest.mark.parametrize("patch", [*PATCHES, *patches.DECOMPOSITIONS.values()], ids=lambda patch: patch.path)
def test_this_torch_has_each_function_that_is_wrapped(patch):
    function = pkgutil.resolve_name(f"{patch.module}:{patch.path}")
    assert callable(function)
    if patch.parameters:
        assert tuple(inspect.signature(function).parameters)[: len(patch.parameters)] == patch.parameters


def test_what_a_new_torch_has_changed_is_named():
    source = Source(
        "import torch\n"
        "from torch._dynamo import no_such_module\n"
        "torch._C._no_such_function()\n"
        "torch._C._dispatch_has_kernel('aten::mm', 'one too many')\n"
        "torch.utils._pytree.tree_leaves(no_such_keyword=1)\n"
        "node._sequence_nr(), operator._schema, operator._no_such_attribute\n"
    )
    named = [
        "_no_such_function",
        "no_such_module",
        "_dispatch_has_kernel",
        "tree_leaves",
        "_no_such_attribute",
    ]
    found = changes(source)
    assert len(found) == len(named) and all(name in text for name, text in zip(named, found, strict=True))


def test_a_private_part_is_noticed_however_it_is_reached():
    source = Source(
        "import torch._inductor.config as settings\n"
        "from torch import _C, ops\n"
        "ops.aten._softmax, operator._schema, self._schema_of_ours, point._asdict()\n"
    )
    assert private_parts(source) == ["_schema", "torch._C", "torch._inductor.config"]


def test_no_other_file_uses_a_private_part():
    files = {str(file.relative_to(PACKAGE)): file for file in PACKAGE.rglob("*.py") if file not in INTERNALS}
    used = {name: private_parts(Source(file.read_text())) for name, file in files.items()}
    used["pencil/transports/shmem.py"].remove("_data")  # it is NVSHMEM's
    assert not {name: parts for name, parts in used.items() if parts}
    assert len(INTERNALS) - 1 <= MOST_INTERNALS  # without __init__.py


def test_only_tests_use_mocks():
    mocks = re.compile(r"unittest\.mock|from unittest import")
    using = [
        str(file.relative_to(PACKAGE)) for file in PACKAGE.rglob("*.py") if mocks.search(file.read_text())
    ]
    assert not using
