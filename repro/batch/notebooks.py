"""Finding a notebook, and reading the names and types of its parameters without running it."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from repro.records.codec import suggestion

_PACKAGE = Path(__file__).parents[1]
_TYPES = {"bool": bool, "int": int, "float": float, "str": str, "tuple": list, "list": list, "dict": dict}


@dataclass(frozen=True)
class Notebook:
    path: Path
    digest: str  # of its cells' sources
    parameters: dict[str, type | None]  # None if its type is not known


def ours() -> dict[str, Path]:
    """The notebooks that come with repro, by name."""
    installed = _PACKAGE / "_notebooks"
    folder = installed if installed.is_dir() else _PACKAGE.parent / "notebooks"
    return {path.stem: path for path in sorted(folder.glob("*.ipynb"))}


def find(name: str) -> Notebook:
    """The user's notebook by its path, or ours by its name."""
    import nbformat  # only here: it would slow the start of every command

    path, known = Path(name).expanduser(), ours()
    if not path.is_file():
        if (stem := name.removesuffix(".ipynb")) not in known:
            hint = suggestion(name, known)
            raise ValueError(f"{name!r} is neither a file nor one of our notebooks; {hint}")
        path = known[stem]
    try:
        cells = nbformat.reads(path.read_bytes().decode("utf-8-sig"), as_version=4).cells
        sources = [cell.source for cell in cells]
        tagged = [cell.source for cell in cells if "parameters" in cell.metadata.get("tags", ())]
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise ValueError(f"{path} is not a notebook: {str(error).partition(chr(10))[0][:200]}") from None
    digest = hashlib.sha256(repr(sources).encode()).hexdigest()
    return Notebook(path.absolute(), digest, _parameters(path, tagged[0]) if tagged else {})


def _parameters(path: Path, source: str) -> dict[str, type | None]:
    """The names that a cell assigns to, each with the type of its annotation or else of its value.

    ``papermill.inspect_notebook`` would miss ``x: int | None = None``, and every line with a second "=".
    """
    try:
        statements = ast.parse(re.sub(r"(?m)^[ \t]*[%!].*", "", source)).body  # without IPython's magics
    except SyntaxError as error:
        raise ValueError(f"the parameters cell of {path} is not Python: {error}") from None
    found: dict[str, type | None] = {}
    for statement in statements:
        match statement:
            case ast.AnnAssign(ast.Name(name), annotation, value):
                declared = re.split(r"[\[ ]", ast.unparse(annotation).strip("'"))[0]
                found[name] = _TYPES.get(declared.lower()) or _type_of(value)
            case ast.Assign(targets, value):
                found |= {each.id: _type_of(value) for each in targets if isinstance(each, ast.Name)}
    return found


def _type_of(default: ast.expr | None) -> type | None:
    with contextlib.suppress(ValueError, TypeError):
        return _TYPES.get(type(ast.literal_eval(default)).__name__) if default else None
    return None
