"""Writes a fused kernel's source. It depends on the chain and on how its operands lie, but on no size."""

from __future__ import annotations

import functools
import re
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from repro.fusion.graph import Form
from repro.fusion.lowering import RowSum

THREADS = 256
RESIDENT = 3  # blocks of a sum that share a multiprocessor, at least
_LITERAL = re.compile(r"(?<![\w{.])\d+\.\d*(e-?\d+)?")


class Walk(Enum):
    """How the threads go over the space."""

    MAP = "map"
    ROWS = "rows"  # a row stays within a block, which can so sum it
    SUMS = "sums"  # the results are summed over the outer axes
    MOMENTS = "moments"


class Transfer(NamedTuple):
    """A load or a store. The accesses are numbered in the order of the loads, and then of the stores."""

    dtype: str
    mode: str  # "vector", "strided" or "single": see kernel.h


class Formula(NamedTuple):
    text: str
    dtype: str
    terms: tuple[int, ...]
    numbers: tuple[Form, ...]


class Program(NamedTuple):
    walk: Walk
    width: int  # values in an item
    items: int  # of a thread
    rank: int
    terms: tuple[Transfer | Formula | RowSum, ...]
    stores: tuple[tuple[int, Transfer], ...]  # each with its term
    summed: tuple[int, ...] = ()  # terms
    folds: bool = False  # the innermost axis is summed too

    @property
    def loads(self) -> list[int]:
        """Their terms."""
        return [n for n, term in enumerate(self.terms) if isinstance(term, Transfer)]

    @property
    def accesses(self) -> int:
        """A sum's last one is to its partial sums."""
        return len(self.loads) + len(self.stores) + bool(self.summed)

    @property
    def numbers(self) -> int:
        return self.first_number(len(self.terms))

    def first_number(self, term: int) -> int:
        return sum(len(each.numbers) for each in self.terms[:term] if isinstance(each, Formula))

    def is_wide(self, formula: Formula) -> bool:
        """It computes in float64 if an operand or its result is, and else in float32."""
        return "float64" in (formula.dtype, *(self.terms[each].dtype for each in formula.terms))


def source_of(program: Program) -> str:
    return _Writer(program).source()


@functools.cache
def header(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8").replace("#pragma once", "")


def preamble(constants: dict[str, int]) -> str:
    lines = [f"constexpr int k{name} = {value};" for name, value in {"Threads": THREADS, **constants}.items()]
    return "\n".join([*lines, header("kernel.h")])


def rounding(dtype: str) -> str:
    """The function of kernel.h that rounds to it."""
    return "boolean" if dtype == "bool" else dtype


def _held_as(dtype: str) -> str:
    return "double" if dtype == "float64" else "float"


class _Writer:
    """Each term is an array of a thread. It is computed just before its first use, to save registers."""

    def __init__(self, program: Program) -> None:
        self.program, self.lines, self.written = program, list[str](), set[int]()

    def source(self) -> str:
        program = self.program
        constants = {"Width": program.width, "Items": program.items, "Rank": program.rank, "Code": 1}
        constants |= {"Accesses": program.accesses, "Numbers": max(program.numbers, 1)}
        constants["Resident"] = RESIDENT if program.summed else 1
        arrays = [f"{_held_as(x.dtype)} t{n}[kCopies][kItems][kWidth];" for n, x in enumerate(program.terms)]
        self.sums() if program.summed else self.map()
        start = ["FUNCTION void fused::run(const Params& p, unsigned block) {", "Item item[kCopies][kItems];"]
        return "\n".join([preamble(constants), *start, *arrays, *self.lines, "}"])

    def map(self) -> None:
        place = "in_row" if self.program.walk is Walk.ROWS else "anywhere"
        self.lines.append(f"EACH_THREAD EACH_ITEM item[me][u].{place}(p, block, thread, u);")
        for n, term in enumerate(self.program.terms):
            if isinstance(term, RowSum):
                self.lines += [f"{_held_as(term.dtype)} sum{n}[kCopies] = {{}};", "EACH_THREAD {"]
                self.term(term.term)
                add = f"EACH_VALUE sum{n}[me] += item[me][u].is_inside ? t{term.term}[me][u][v] : 0;"
                self.lines += [add, "}", f"add_lanes(p, sum{n});"]
        self.lines.append("EACH_THREAD {")
        self.stores()
        self.lines.append("}")

    def sums(self) -> None:
        program, lines = self.program, self.lines
        kind, powers = ("Moments", 2) if program.walk is Walk.MOMENTS else ("Sums", 1)
        summed = list(enumerate(program.summed))
        lines += [f"{kind}<{_held_as(program.terms[term].dtype)}> total{n}[kCopies];" for n, term in summed]
        lines += [
            "Walk walks[kCopies];",
            "EACH_THREAD {",
            "auto& walk = walks[me];",
        ]
        lines.append(f"walk.start(p, block, thread, {int(program.folds)});")
        lines.append("for (; walk.depth < walk.end; walk.depth += kItems * walk.rows) {")
        lines.append("EACH_ITEM walk.place(p, item[me][u], u);")
        for n, term in summed:
            self.term(term)
            lines.append(f"EACH_ITEM total{n}[me].add(item[me][u], t{term}[me][u]);")
        self.stores()
        lines += ["}", "}", "SHARED double shared[kThreads * kWidth];"]
        lines += [
            f"store_partial(p, walks, total{n}, kWidth, {k}, p.data[kAccesses - 1], {n + k}, shared);"
            for n, _ in summed
            for k in range(powers)
        ]

    def stores(self) -> None:
        """They come after all loads, since a result may take the place of an operand."""
        for term, _ in self.program.stores:
            self.term(term)
        for access, (term, store) in enumerate(self.program.stores, len(self.program.loads)):
            self.transfer("store", store, access, term)

    def transfer(self, verb: str, how: Transfer, access: int, term: int) -> None:
        function = f"{verb}_{how.mode}<{rounding(how.dtype)}_bits>"
        self.lines.append(f"EACH_ITEM {function}(p, {access}, item[me][u], t{term}[me][u]);")

    def term(self, n: int) -> None:
        if n in self.written:
            return
        self.written.add(n)
        if isinstance(term := self.program.terms[n], Transfer):
            return self.transfer("load", term, self.program.loads.index(n), n)
        value = f"sum{n}[me]" if isinstance(term, RowSum) else self.formula(n, term)
        return self.lines.append(f"EACH_VALUE t{n}[me][u][v] = {value};")

    def formula(self, n: int, term: Formula) -> str:
        for each in term.terms:
            self.term(each)
        is_wide = self.program.is_wide(term)
        operands = [f"{'double' * is_wide}(t{each}[me][u][v])" for each in term.terms]
        numbers = enumerate(term.numbers, self.program.first_number(n))
        operands += [f"p.number[{at}].{'wide' if form is Form.DOUBLE else 'narrow'}" for at, form in numbers]
        if term.text == "{0} / {1}" and len(term.terms) == 2 and not is_wide:
            self.lines.append("divide(t{}[me], t{}[me], t{}[me]);".format(n, *term.terms))
            return f"{rounding(term.dtype)}(t{n}[me][u][v])"
        text = term.text if is_wide else _LITERAL.sub(r"\g<0>f", term.text)
        return f"{rounding(term.dtype)}({text.format(*operands)})"
