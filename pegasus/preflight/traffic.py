"""Counts the kernels of a program that XLA has compiled for a GPU, and the bytes that they move.

A kernel that reads a slice is charged for the whole operand, and caches are ignored, so the bytes
are an upper bound.
"""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_ARRAY = re.compile(r"\b(?:pred|(?:bf|[fsu])(\d+))\[([\d,]*)\]")
_WORKSPACE = re.compile(r"[su]8\[\d+\]")
_COMPUTATION = re.compile(r"(ENTRY )?%([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)")
_KERNELS = ("fusion", "custom-call", "copy")
_COLLECTIVES = re.compile(r"all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute")


class Instruction(NamedTuple):
    name: str
    result: str
    op: str
    rest: str  # The operands, and then the attributes.

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.\-]+)", self.rest.partition(")")[0])

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.rest)
        return found[1] if found else ""

    @property
    def kind(self) -> str:
        target = self.attribute(r'custom_call_target="([^"]+)"')
        return "attention" if "fmha" in target else "products" if "cublas" in target else "other"


class Traffic(NamedTuple):
    kernels: int
    bytes_by_kind: dict[str, int]  # Of products, attention and other kernels.
    collective_bytes: int  # The results of all that the devices exchange.
    overlapped_bytes: int  # Those of them that are under way while a product runs.
    host_waits: int  # A GPU stops for the host at the condition of a loop whose length varies.

    @property
    def bytes_moved(self) -> int:
        return sum(self.bytes_by_kind.values())


def count(hlo: str, open_trips: int = 1) -> Traffic:
    """`open_trips` is how often a loop runs whose length the compiler does not know."""
    computations = _computations(hlo)
    totals, by_kind = collections.Counter[str](), collections.Counter[str]()

    def walk(name: str, times: int, open_trips: int) -> None:
        own = computations[name]
        results = {each.name: each.result for each in own}
        for each in own:
            if each.op in ("while", "call"):
                known = each.attribute(r'known_trip_count":\{"n":"(\d+)')
                is_open = each.op == "while" and not known
                inner = each.attribute(r"(?:body|to_apply)=%([\w.\-]+)")
                trips = open_trips if is_open else int(known or 1)
                totals["host_waits"] += times * trips * is_open
                walk(inner, times * trips, 1 if is_open else open_trips)
            elif each.op in _KERNELS:
                read = sum(_size(results.get(operand, "")) for operand in set(each.operands))
                written = _size(_WORKSPACE.sub("", each.result))
                if "dynamic_update_slice" in each.name:  # As of a search's cache, in place.
                    read = written = max(read - written, 0)
                by_kind[each.kind] += times * (read + written)
                totals["kernels"] += times
        for size, is_overlapped in _collectives(own, computations):
            totals["collective_bytes"] += times * size
            totals["overlapped_bytes"] += times * size * is_overlapped

    walk("ENTRY", 1, open_trips)
    others = (totals[name] for name in Traffic._fields[2:])
    return Traffic(totals["kernels"], dict(by_kind), *others)


def _collectives(
    schedule: list[Instruction], computations: dict[str, list[Instruction]]
) -> Iterator[tuple[int, bool]]:
    """Yields each one's bytes, and whether a product lies between its start and its end."""
    products, at_start = 0, {}
    for each in schedule:
        products += each.kind != "other"
        called = computations.get(each.attribute(r"calls=%([\w.\-]+)"), [])
        is_collective = any(_COLLECTIVES.match(part.op) for part in (each, *called))
        if is_collective and each.op.endswith("-start"):
            at_start[each.name] = products
        elif each.op.endswith("-done") and each.operands[0] in at_start:
            yield _size(each.result), products > at_start[each.operands[0]]
        elif _COLLECTIVES.fullmatch(each.op):
            yield _size(each.result), False


def _computations(hlo: str) -> dict[str, list[Instruction]]:
    computations: dict[str, list[Instruction]] = {}
    own: list[Instruction] = []
    for line in hlo.splitlines():
        if head := _COMPUTATION.match(line):
            own = computations["ENTRY" if head[1] else head[2]] = []
        elif found := _INSTRUCTION.match(line):
            own.append(Instruction(*found.groups()))
    return computations


def _size(types: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
        for bits, shape in _ARRAY.findall(types)
    )
