"""Translates a fused kernel for interpreter.h, which stands in for it while it is being compiled."""

from __future__ import annotations

import ast
import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from repro.fusion.graph import Form
from repro.fusion.lowering import MOST_AXES, RowSum
from repro.fusion.source import Formula, Program, Transfer, Walk, header, preamble, rounding

# What the 4 kB of a launch's parameters hold. A kernel that needs more is compiled before it runs.
WORDS, RANK, _CODE = 40, MOST_AXES, 512  # addresses and numbers; loops; instructions
_REGISTERS, _MOST_SUMS, _MOST_ROW_SUMS = 48, 2, 8
_UNREAD = _REGISTERS - 1  # takes the results that nothing reads

_DTYPES = ("float16", "bfloat16", "float32", "float64", "boolean")
_SIGNS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_TESTS: dict[type, str] = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
_REAL = ("abs", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf")
_ONLY_NARROW = {"pow": 2, "fma": 3, "fmax": 2, "fmin": 2}  # with the numbers of their arguments
_ONLY_NARROW |= dict.fromkeys(("rsqrt", "quick_exp", "quick_inverse", "float16", "bfloat16", "boolean"), 1)


def _statements() -> dict[tuple[str, bool], str]:
    """The C++ of each operation, by its name and by whether it computes in float64."""
    found = {("end", False): "return", ("inside", False): "to.narrow = item.is_inside"}
    found["moments", False] = "self.moments[v].add(item, alone(a.narrow))"
    for name, count in _ONLY_NARROW.items():
        arguments = ("a.narrow", "b.narrow", "self.registers[k].narrow")[:count]
        found[name, False] = f"to.narrow = {name}({', '.join(arguments)})"
    for is_wide, own, other in ((False, "narrow", "wide"), (True, "wide", "narrow")):
        each = {name: f"to.{own} = {name}(a.{own})" for name in _REAL}
        each |= {sign: f"to.{own} = a.{own} {sign} b.{own}" for sign in _SIGNS.values()}
        each |= {sign: f"to.narrow = a.{own} {sign} b.{own}" for sign in _TESTS.values()}
        each |= {
            "negate": f"to.{own} = -a.{own}",
            "cast": f"to.{own} = a.{other}",
            "where": f"to.{own} = a.narrow != 0 ? b.{own} : self.registers[k].{own}",
            "number": "to.word = p.data[k]",
            "literal": "to.wide = bits_as<double>(p.code[at] | 1ull * p.code[at + 1] << 32), at += 2",
            "sum": f"self.{own}_sums[k][v].add(item, alone(a.{own}))",
        }
        for dtype in (x for x in _DTYPES if (x == "float64") == is_wide):
            each[f"load {dtype}"] = f"load_strided<{dtype}_bits>(p, k, item, alone(to.{own}))"
            for mode in ("strided", "single"):
                each[f"{mode} {dtype}"] = f"store_{mode}<{dtype}_bits>(p, k, item, alone(a.{own}))"
        found |= {(name, is_wide): statement for name, statement in each.items()}
    return found


_STATEMENTS = _statements()
_OPCODES = {key: number for number, key in enumerate(_STATEMENTS)}


def interpreter_source() -> str:
    constants = {"Width": 1, "Items": 1, "Rank": RANK, "Accesses": WORDS, "Numbers": 1, "Code": _CODE}
    constants |= {"Resident": 4, "Registers": _REGISTERS, "MostSums": _MOST_SUMS, "Widest": 8}
    cases = " ".join(f"case {n}: {statement}; break;" for n, statement in enumerate(_STATEMENTS.values()))
    return "\n".join([preamble(constants), f"#define OPERATIONS {cases}", header("interpreter.h")])


class _Value(NamedTuple):
    number: int  # of its instruction, or below 0 for a sum along a row
    is_wide: bool


class _Instruction(NamedTuple):
    name: str
    is_wide: bool
    operands: tuple[_Value, ...]
    constant: int | bytes  # the number of an access, a word or a sum; or a literal


@functools.lru_cache(maxsize=1024)
def code_of(program: Program) -> bytes | None:
    """``Params.code`` for the interpreter. None if it does not fit."""
    terms, is_moments = program.terms, program.walk is Walk.MOMENTS
    rows = [n for n, term in enumerate(terms) if isinstance(term, RowSum)]
    wide_sums, wide_rows = (
        sum((terms[n].dtype == "float64") << bit for bit, n in enumerate(each))
        for each in (program.summed, rows)
    )
    if program.accesses + program.numbers > WORDS or program.rank > RANK or len(rows) > _MOST_ROW_SUMS:
        return None
    if len(program.summed) > _MOST_SUMS or (is_moments and wide_sums):
        return None
    passes = [_Pass(program, rows).code(row) for row in [*rows, None]]
    fields = program.width, program.items, program.walk is Walk.ROWS, len(rows), len(program.summed)
    code = struct.pack(
        "10B2x", *fields, is_moments, program.folds, program.accesses - 1, wide_sums, wide_rows
    )
    body = b""
    for each in passes:
        if each is None:
            return None
        code, body = code + struct.pack("I", 3 + len(passes) + len(body) // 4), body + each
    return (code + body).ljust(4 * _CODE, b"\0") if len(code + body) <= 4 * _CODE else None


@functools.lru_cache(maxsize=1024)
def _parsed(formula: str, operands: int) -> ast.expr:
    return ast.parse(formula.format(*(f"x{n}" for n in range(operands))), mode="eval").body


class _Pass:
    """The instructions for one value. Formulas get the types that C++ gives them in source.py."""

    def __init__(self, program: Program, rows: list[int]) -> None:
        self.program, self.instructions = program, dict[_Instruction, int]()
        self.values = {n: _Value(~at, program.terms[n].dtype == "float64") for at, n in enumerate(rows)}
        self.row_sums = len(rows)

    def code(self, row: int | None) -> bytes | None:
        """It adds to that sum along the row, or else it stores the results."""
        program = self.program
        if row is not None and isinstance(term := program.terms[row], RowSum):
            total, value = self.values[row], self.term(term.term)
            value = self.emit(
                "where", value.is_wide, self.emit("inside", False), value, self.literal(0.0, value.is_wide)
            )
            return self.encoded(
                {self.cast(self.promoted("+", total, value), total.is_wide).number: ~total.number}
            )
        for number, value in enumerate(map(self.term, program.summed)):
            self.emit(
                "moments" if program.walk is Walk.MOMENTS else "sum", value.is_wide, value, constant=number
            )
        values = [self.term(n) for n, _ in program.stores]  # all loads come before the stores
        for access, (value, (_, store)) in enumerate(
            zip(values, program.stores, strict=True), len(program.loads)
        ):
            name = f"{'single' if store.mode == 'single' else 'strided'} {rounding(store.dtype)}"
            is_wide = store.dtype == "float64"
            self.emit(name, is_wide, self.cast(value, is_wide), constant=access)
        return self.encoded({})

    def emit(self, name: str, is_wide: bool, *operands: _Value, constant: int | bytes = 0) -> _Value:
        index = self.instructions.setdefault(
            _Instruction(name, is_wide, operands, constant), len(self.instructions)
        )
        return _Value(index, is_wide and name not in _TESTS.values())

    def literal(self, number: float, is_wide: bool) -> _Value:
        return self.emit("literal", is_wide, constant=struct.pack("d" if is_wide else "f4x", number))

    def cast(self, x: _Value, is_wide: bool) -> _Value:
        return x if x.is_wide == is_wide else self.emit("cast", is_wide, x)

    def promoted(self, name: str, *operands: _Value) -> _Value:
        is_wide = any(x.is_wide for x in operands)
        return self.emit(name, is_wide, *(self.cast(x, is_wide) for x in operands))

    def call(self, name: str, *operands: _Value) -> _Value:
        if name in ("float32", "float64"):
            return self.cast(operands[0], name == "float64")
        if name == "where":
            test = (
                self.promoted("!=", operands[0], self.literal(0.0, True))
                if operands[0].is_wide
                else operands[0]
            )
            return self.emit(name, operands[1].is_wide, test, *operands[1:])
        return self.promoted(name, *(self.cast(x, x.is_wide and name in _REAL) for x in operands))

    def term(self, n: int) -> _Value:
        if n not in self.values:
            term = self.program.terms[n]
            if isinstance(term, Transfer):
                name, access = f"load {rounding(term.dtype)}", self.program.loads.index(n)
                self.values[n] = self.emit(name, term.dtype == "float64", constant=access)
            elif isinstance(term, Formula):
                self.values[n] = self.formula(n, term)
        return self.values[n]

    def formula(self, n: int, term: Formula) -> _Value:
        is_wide, first = self.program.is_wide(term), self.program.accesses + self.program.first_number(n)
        operands = [self.cast(self.term(each), is_wide) for each in term.terms]
        operands += [
            self.emit("number", form is Form.DOUBLE, constant=at)
            for at, form in enumerate(term.numbers, first)
        ]
        return self.call(
            rounding(term.dtype), self.expression(_parsed(term.text, len(operands)), operands, is_wide)
        )

    def expression(self, node: ast.expr, operands: Sequence[_Value], is_wide: bool) -> _Value:
        def of(*nodes: ast.expr) -> list[_Value]:
            return [self.expression(each, operands, is_wide) for each in nodes]

        match node:
            case ast.Name(name):
                return operands[int(name[1:])]
            case ast.Constant(float(number)):
                return self.literal(number, is_wide)
            case ast.UnaryOp(ast.UAdd(), x):
                return of(x)[0]
            case ast.UnaryOp(ast.USub(), x):
                return self.promoted("negate", *of(x))
            case ast.BinOp(x, ast.BitOr(), y):
                return self.call("fmax", *of(x, y))
            case ast.BinOp(x, sign, y):
                return self.promoted(_SIGNS[type(sign)], *of(x, y))
            case ast.Compare(x, [sign], [y]):
                return self.promoted(_TESTS[type(sign)], *of(x, y))
            case ast.Call(ast.Name(name), arguments):
                return self.call(name, *of(*arguments))
        raise ValueError(f"a fused formula cannot have {ast.unparse(node)}")

    def encoded(self, fixed: dict[int, int]) -> bytes | None:
        """A register is free again after its last use. ``fixed`` has those of some instructions' results."""
        last_use = {x.number: at for each, at in self.instructions.items() for x in each.operands}
        registers = {~n: n for n in range(self.row_sums)} | fixed
        free, code = list(range(_UNREAD - 1, self.row_sums - 1, -1)), list[bytes]()
        for (name, is_wide, operands, constant), at in self.instructions.items():
            free += sorted(
                {registers[x.number] for x in operands if x.number >= 0 and last_use[x.number] == at}
            )
            if at in last_use:
                if not free:
                    return None
                registers[at] = free.pop()
            fields = [registers.get(at, _UNREAD), *(registers[x.number] for x in operands), 0, 0, 0][:4]
            fields[3] |= constant if isinstance(constant, int) else 0
            code.append(
                struct.pack("I", _OPCODES[name, is_wide] + sum(x << 8 + 6 * n for n, x in enumerate(fields)))
            )
            code.append(constant if isinstance(constant, bytes) else b"")
        return b"".join(code) + struct.pack("I", _OPCODES["end", False])
