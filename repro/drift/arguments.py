"""What a record says of a call's arguments: its text has numbers and options, such as ", eps 1e-05"."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import replace

from repro.records.runs import Site

_ARGUMENT = re.compile(r", (\w+) ([^\s,()]+)(?=,|$)")
_NUMBER = re.compile(r", \w+ -?(\d[\d.e+-]*|inf)(?=,|$)")
_SHAPE = re.compile(r'"shape": \[([\d, ]*)\]')
# They say where and how a result is stored. "in" comes before an autograd node.
_NO_ARITHMETIC = ("dtype", "device", "layout", "memory_format", "pin_memory", "non_blocking", "in")


@functools.lru_cache(maxsize=4096)
def differing(a: str, b: str) -> str:
    """Such as "eps is 1e-12 in a, and 0.01 in b". It is empty if the texts show no such argument."""
    mine, theirs = dict(_ARGUMENT.findall(a)), dict(_ARGUMENT.findall(b))
    names = [name for name, x in mine.items() if theirs.get(name, x) != x and name not in _NO_ARITHMETIC]
    return "; ".join(f"{name} is {mine[name]} in a, and {theirs[name]} in b" for name in names)


def tensor_sizes(site: Site) -> set[int]:
    """How many elements each of the call's tensors has."""
    shapes = _SHAPE.findall(site.described or "")
    return {math.prod(map(int, shape.replace(",", " ").split())) for shape in shapes}


def has_other_options(a: Site, b: Site) -> bool:
    """Words and truth values, which a row's hash of the numbers leaves out."""
    return a.call != b.call and bool(differing(without_numbers(a).call, without_numbers(b).call))


@functools.lru_cache(maxsize=4096)
def without_numbers(site: Site) -> Site:
    """A site's text has the numbers of its first call. A later one may have others, as a schedule sets."""
    return replace(site, call=_NUMBER.sub("", site.call))
