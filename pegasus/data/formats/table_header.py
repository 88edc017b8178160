"""Finds a table's header, and with it the delimiter."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from pegasus.data.fields import NoSuchFields
from pegasus.data.records import BadFile, Row

_MOST_LINES_ABOVE = 50

Choose = Callable[[list[str]], tuple[str, ...]]


class Header(NamedTuple):
    lines_above: int
    delimiter: str
    cells: list[str]
    titles: int = 0  # Of the lines above, those that hold text.
    is_quoted: bool = False

    @property
    def width(self) -> int:
        """A sheet may have unused columns at its right."""
        return max((at + 1 for at, cell in enumerate(self.cells) if cell.strip()), default=0)

    @property
    def shape(self) -> tuple[str, int]:
        return self.delimiter, sum(bool(cell.strip()) for cell in self.cells)


def find(head: str, delimiters: str, choose: Choose) -> Header | Row | None:
    """Takes the first line that names the fields. Returns a row with the error if none does."""
    first_lines = itertools.islice(io.StringIO(head, newline=""), _MOST_LINES_ABOVE)
    lines = [line.removeprefix("\ufeff") for line in first_lines]
    told = re.fullmatch(r'(?i)"?sep=(.)"?[,;\t]*[\r\n]*', lines[0]) if lines else None
    candidates = [
        Header(at, delimiter, cells)
        for at in range(bool(told), len(lines))
        for delimiter in (told[1] if told else delimiters)
        if any(map(str.strip, cells := _cells(lines[at:], delimiter)))
    ]
    refused: dict[tuple[str, int], Row] = {}  # The first line of each shape.
    for header in sorted(candidates, key=lambda h: (h.lines_above, -h.width)):
        try:
            chosen = choose(header.cells)
        except NoSuchFields as error:
            refused.setdefault(header.shape, Row("line", header.lines_above + 1, error))
            continue
        except BadFile as error:
            return Row("line", header.lines_above + 1, error)
        # Below a line like itself, it is a row that happens to hold a word such as "article".
        if header.shape in refused and len(chosen) < header.shape[1]:
            return refused[header.shape]
        above = lines[bool(told) : header.lines_above]
        titles = sum(bool(line.strip(",;\t\r\n ")) for line in above)
        return header._replace(titles=titles, is_quoted=lines[header.lines_above].startswith('"'))
    # The likeliest header is the first line of the commonest shape.
    counts = collections.Counter(header.shape for header in candidates)
    return refused[max(counts, key=lambda s: (s[1] > 1, counts[s]))] if counts else None


def _cells(lines: list[str], delimiter: str) -> list[str]:
    with contextlib.suppress(csv.Error):
        cells = next(csv.reader(lines, delimiter=delimiter))
        # The quotes of `a, "b"`, which only skipinitialspace would take off.
        return [re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in cells]
    return []
