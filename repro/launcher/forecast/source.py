"""What the script's text says about a line that is running."""

from __future__ import annotations

import ast
import functools
import linecache

_TESTS = (ast.Compare, ast.BoolOp, ast.IfExp, ast.Not, ast.comprehension, ast.Assert)


@functools.cache
def _statements(file: str) -> list[ast.stmt]:
    """The outer ones come first."""
    try:
        return [x for x in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(x, ast.stmt)]
    except SyntaxError:
        return []


@functools.cache
def passing(file: str, line: int) -> bool | None:
    """The truth value that gets past an ``assert``, or past an ``if`` that only raises, at this line."""
    for node in _statements(file):
        if isinstance(node, ast.Assert | ast.If) and node.lineno <= line <= (node.test.end_lineno or 0):
            if isinstance(node, ast.If) and not isinstance(node.body[0], ast.Raise):
                return None
            test, wanted = node.test, isinstance(node, ast.Assert)
            while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
                test, wanted = test.operand, not wanted
            return None if any(isinstance(x, ast.Not | ast.IfExp) for x in ast.walk(test)) else wanted
    return None


def is_in_endless_loop(stack: list[tuple[str, int]]) -> bool:
    """Whether the innermost loop around these lines, which go from the inside out, has no way out."""
    return next((each for file, line in stack if (each := _is_endless(file, line)) is not None), False)


@functools.cache
def _is_endless(file: str, line: int) -> bool | None:
    """None if the line is in no loop."""
    loops = (x for x in _statements(file) if isinstance(x, ast.While | ast.For))
    around = [x for x in loops if x.lineno <= line <= (x.end_lineno or 0)]
    if not around:
        return None
    loop = around[-1]
    if any(isinstance(x, ast.Break | ast.Return) for x in ast.walk(loop)):
        return False
    if isinstance(loop, ast.While):
        return isinstance(loop.test, ast.Constant)
    return ast.unparse(loop.iter).removeprefix("itertools.").startswith(("count(", "cycle("))


@functools.cache
def only_picks_a_number(file: str, line: int) -> bool:
    """Whether the only test at this line can be that of Python's ``min`` or ``max``."""
    around = [x for x in _statements(file) if x.lineno <= line <= (x.end_lineno or 0)]
    nodes = list(ast.walk(around[-1])) if around and not hasattr(around[-1], "body") else []
    calls = {ast.unparse(x.func) for x in nodes if isinstance(x, ast.Call)}
    return bool(calls & {"min", "max"}) and not any(isinstance(x, _TESTS) for x in nodes)
