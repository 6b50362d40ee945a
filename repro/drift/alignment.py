"""Which rows of two steps hold the same tensor: call by call where the calls agree, and else by layer."""

from __future__ import annotations

import difflib
import functools
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from repro.records.runs import Site

_WINDOW = 4000  # items that are matched at once, which keeps the time linear
_WRAPPERS = re.compile(r"\.(_orig_mod|module|_checkpoint_wrapped_module|_fsdp_wrapped_module)\b")
COMPUTED = ("result", "random", "list")


class Pair(NamedTuple):
    a: int
    b: int
    is_loose: bool = False  # the layer has made it by other calls


class _Stretch(NamedTuple):
    """The rows of one layer's consecutive calls."""

    key: tuple[str, str]
    rows: list[int]
    calls: tuple[Hashable, ...]  # without inputs and casts


@functools.lru_cache(maxsize=2**14)
def path_of(layer: str) -> str:
    """Such as ".down.0" for "UNet.down.0 (Conv3d)", whatever wraps the model. It is empty outside of one."""
    if re.search(r":\d+$", layer) or not layer:
        return ""
    return "." + _WRAPPERS.sub("", layer.partition(" (")[0]).partition(".")[2]


def is_in_model(site: Site) -> bool:
    """Or in a backward pass or an optimizer. The rest prepares weights and data, or logs."""
    return site.phase != "forward" or bool(path_of(site.layer))


def align(a: Sequence[Site], b: Sequence[Site]) -> list[Pair]:
    """In rising order on both sides."""
    if (pairs := _call_by_call(a, b, range(len(a)), range(len(b)))) is not None:
        return pairs
    if all(_token(x) == _token(y) for x, y in zip(a, b, strict=False)):  # one has ended within the step
        return [Pair(n, n) for n in range(min(len(a), len(b)))]
    pairs, found = _by_layer(a, b), list[Pair]()
    for last, following in itertools.pairwise([Pair(-1, -1), *pairs, Pair(len(a), len(b))]):
        found += _of_other_shape(a, b, range(last.a + 1, following.a), range(last.b + 1, following.b))
        found.append(following)
    return found[:-1]


def _of_other_shape(a: Sequence[Site], b: Sequence[Site], left: range, right: range) -> list[Pair]:
    """Among rows that have no partner: the first input that both sides read at one place, in two shapes."""

    def inputs(sites: Sequence[Site], rows: range) -> dict[Hashable, list[int]]:
        found: dict[Hashable, list[int]] = {}
        for n in rows:
            if (x := sites[n]).kind == "input" and x.phase == "forward":
                found.setdefault((path_of(x.layer), _file_and_line(x), x.operator, not x.eps), []).append(n)
        return found

    mine, theirs = inputs(a, left), inputs(b, right)
    alike = (
        zip(x, theirs[key], strict=True) for key, x in mine.items() if len(theirs.get(key, ())) == len(x)
    )
    return sorted(Pair(i, j) for i, j in itertools.chain(*alike) if a[i].shape != b[j].shape)[:1]


def _by_layer(a: Sequence[Site], b: Sequence[Site]) -> list[Pair]:
    left, right, pairs = _stretches(a), _stretches(b), list[Pair]()
    by_layer = list(_matches([x.key for x in left], [x.key for x in right]))
    for (i0, j0), (i1, j1) in itertools.pairwise([(-1, -1), *by_layer, (len(left), len(right))]):
        between = left[i0 + 1 : i1], right[j0 + 1 : j1]  # a port may have other names for its layers
        for i, j in _matches(*([(x.key[1], x.calls) for x in each] for each in between)):
            pairs += _call_by_call(a, b, between[0][i].rows, between[1][j].rows) or []
        if i1 < len(left):
            following = left[i1 + 1].key if i1 + 1 < len(left) else ("", "")
            pairs += _in_one_layer(a, b, left[i1], right[j1], following)
    return pairs


def _token(site: Site) -> Hashable:
    return site.kind in COMPUTED or site.kind, site.operator, site.shape, site.phase == "backward"


def _call_by_call(
    a: Sequence[Site], b: Sequence[Site], left: Sequence[int], right: Sequence[int]
) -> list[Pair] | None:
    for kinds in (None, COMPUTED):
        mine, theirs = (
            [n for n in rows if not kinds or x[n].kind in kinds] for x, rows in ((a, left), (b, right))
        )
        if [_token(a[n]) for n in mine] == [_token(b[n]) for n in theirs]:
            return (
                list(map(Pair, mine, theirs))
                if not kinds
                else _with_the_rest(a, b, left, right, mine, theirs)
            )
    return None


def _with_the_rest(
    a: Sequence[Site],
    b: Sequence[Site],
    left: Sequence[int],
    right: Sequence[int],
    mine: list[int],
    theirs: list[int],
) -> list[Pair]:
    """The calls, and between them the inputs of equal shape, which one side may read only through a cast."""
    pairs, ends = (
        list[Pair](),
        [*zip(mine, theirs, strict=True), (left[-1] + 1 if left else 0, right[-1] + 1 if right else 0)],
    )
    i0, j0 = left[0] if left else 0, right[0] if right else 0
    for number, (i1, j1) in enumerate(ends):
        given = [
            [n for n in rows if x[n].kind != "cast"] for x, rows in ((a, range(i0, i1)), (b, range(j0, j1)))
        ]
        shapes = [a[n].shape for n in given[0]], [b[n].shape for n in given[1]]
        if shapes[0] == shapes[1] and len(set(shapes[0])) == len(shapes[0]):
            pairs += [Pair(i, j) for i, j in zip(*given, strict=True) if _is_one_view(a[i], b[j])]
        pairs += [Pair(i1, j1)] * (number < len(mine))
        i0, j0 = i1 + 1, j1 + 1
    return pairs


def _is_one_view(a: Site, b: Site) -> bool:
    """A cast reads a weight as it lies, and a linear layer with no cast reads its transpose."""
    return a.operator == b.operator or ("strides" in a.call) == ("strides" in b.call)


def _stretches(sites: Sequence[Site]) -> list[_Stretch]:
    groups = itertools.groupby(range(len(sites)), lambda n: (path_of(sites[n].layer), sites[n].phase))
    listed = ((key, list(rows)) for key, rows in groups)
    return [
        _Stretch(k, rows, tuple(_token(sites[n]) for n in rows if sites[n].kind in COMPUTED))
        for k, rows in listed
    ]


def _in_one_layer(
    a: Sequence[Site], b: Sequence[Site], left: _Stretch, right: _Stretch, following: tuple[str, str]
) -> list[Pair]:
    if (pairs := _call_by_call(a, b, left.rows, right.rows)) is not None:
        return pairs
    path, phase = left.key
    if not path or phase != "forward":  # there the last call need not make the layer's result
        tokens = ([_on_its_line(x[n]) for n in rows] for x, rows in ((a, left.rows), (b, right.rows)))
        return [Pair(left.rows[i], right.rows[j]) for i, j in _matches(*tokens)]
    inner = following[0] != path and following[0].startswith(path.rstrip(".") + ".")
    mine, theirs = a[left.rows[-1]], b[right.rows[-1]]
    is_alike = mine.shape == theirs.shape and bool(mine.eps) == bool(theirs.eps)
    is_result = is_alike and not (inner and following[1] == phase)
    return [Pair(left.rows[-1], right.rows[-1], True)] * is_result


def _on_its_line(site: Site) -> Hashable:
    """With its autograd node."""
    return _token(site), _file_and_line(site), site.call.partition(", in ")[2]


def _file_and_line(site: Site) -> str:
    """The folder may differ between machines."""
    return site.line.rpartition("/")[2]


def _matches(left: Sequence[Hashable], right: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    i = j = 0
    while i < len(left) and j < len(right):
        matcher = difflib.SequenceMatcher(None, left[i : i + _WINDOW], right[j : j + _WINDOW], autojunk=False)
        found = [(i + x + n, j + y + n) for x, y, size in matcher.get_matching_blocks() for n in range(size)]
        yield from found
        if i + _WINDOW >= len(left) and j + _WINDOW >= len(right):
            return
        i, j = (found[-1][0] + 1, found[-1][1] + 1) if found else (i + _WINDOW, j + _WINDOW)
