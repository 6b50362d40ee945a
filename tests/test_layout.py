"""What the import linter cannot see: an operator that is named by a string."""

import ast
import re
from pathlib import Path

import repro.ops
from repro.oracle.table import references
from repro.records.calls import family
from repro.records.version1 import OPERATORS
from repro.runtime.operation import by_name

PACKAGE = Path(repro.__file__).parent
MACHINERY = ("runtime", "intercept", "compiled", "watch", "launcher", "cases", "hunt")
CATALOGUE = ("cases/catalogue.py", "cases/layers.py")
# Operators whose names are also plain words, methods of a tensor or names of arguments.
WORDS = {"all", "any", "copy", "index", "amax", "amin", "max", "mean", "min", "mode", "std", "sum"}


def named_in(text):
    names = {*map(family, by_name), *references, *OPERATORS} - WORDS
    strings = [
        x.value for x in ast.walk(ast.parse(text)) if isinstance(x, ast.Constant) and type(x.value) is str
    ]
    return [x for x in strings if x in names or re.fullmatch(r"aten(\.|::)\w[\w.]*", x)]


def test_a_name_is_noticed():
    assert named_in("f('aten::mm', 'conv_grad_input', '_softmax', 'aten.', 'a conv')") == [
        "aten::mm",
        "conv_grad_input",
        "_softmax",
    ]


def test_the_machinery_names_no_operation():
    files = {str(x.relative_to(PACKAGE)): x for each in MACHINERY for x in (PACKAGE / each).rglob("*.py")}
    found = {name: named_in(file.read_text()) for name, file in files.items() if name not in CATALOGUE}
    assert len(found) > 50 and not {name: each for name, each in found.items() if each}
