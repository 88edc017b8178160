"""Keeps the inputs of a run's evaluation sets out of its training data.

Every training row is compared. Memory holds a hash of each evaluation input and the number of each
row that is left out, and nothing for the other rows.
"""

import array
import contextlib
import dataclasses
import hashlib
import logging
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from pegasus.data import sources
from pegasus.data.sources import patterns
from pegasus.data.sources.blocks import RawBlock, Source
from pegasus.data.workers import WorkerPool
from pegasus.errors import UserError
from pegasus.params import all_params, saved
from pegasus.params.schema import Params
from pegasus.terminal import Progress

_log = logging.getLogger(__name__)

# A corpus such as C4 would take days to read, and is otherwise read only as training needs it.
MOST_ROWS_REREAD = 2_000_000
_LEAST_FOR_WORKERS = 200_000  # Fewer rows take about as long as the workers take to start.
_WORKERS = 16


def input_key(text: str) -> int:
    """Returns 64 bits of the whole text, which ignore case, spacing and Unicode's variants."""
    plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return int.from_bytes(hashlib.blake2b(plain.encode(), digest_size=8).digest())


def _keys_of_block(block: RawBlock) -> np.ndarray:
    return np.fromiter((input_key(row.inputs) for row in block.texts()), np.uint64)


def _keys_by_block(source: Source) -> Iterator[np.ndarray]:
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(Progress("example", len(source), fleeting=True))
        loaders = (block.read for block in source.blocks())
        each: Iterator[np.ndarray]
        if len(source) < _LEAST_FOR_WORKERS:
            each = (_keys_of_block(load()) for load in loaders)
        else:
            pool = stack.enter_context(contextlib.closing(WorkerPool(_keys_of_block, _WORKERS)))
            each = pool.map(loaders, ahead=_WORKERS)
        for keys in each:
            yield keys
            progress.add(len(keys))


def input_keys(source: Source) -> np.ndarray:
    """Returns the key of each example's input, sorted."""
    return np.sort(np.concatenate([np.zeros(0, np.uint64), *_keys_by_block(source)]))


def _is_among(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    return np.asarray(sorted_keys.take(np.searchsorted(sorted_keys, keys), mode="clip") == keys)


def count_shared(examples: Source, training: Source) -> int:
    """Counts the examples whose input is in the training data."""
    keys = input_keys(examples)
    is_found = np.zeros(len(keys), bool)  # Only the first of several equal keys is marked.
    for block in _keys_by_block(training) if len(keys) else ():
        is_found[np.searchsorted(keys, block[_is_among(block, keys)])] = True
    return int(is_found[np.searchsorted(keys, keys)].sum())


@dataclasses.dataclass(frozen=True)
class LeftOut:
    """What run.json says of the rows that a run does not train on. It holds no text."""

    rows: str = ""  # Their numbers from 0, after the held-out share is taken, as in "0-99,250".
    by_set: Mapping[str, int] = dataclasses.field(default_factory=dict)
    unseen_sets: Sequence[str] = ()  # Fingerprints of sets that have no input in training.
    data_has_changed: bool = False  # The run has trained on other data before this.

    @classmethod
    def of_run(cls, facts: Mapping[str, Any]) -> Self:
        try:
            found = cls(**facts.get("left_out", {}))
            found.numbers()
        except (TypeError, ValueError, AttributeError, OverflowError):
            raise UserError('"left_out" in the run\'s run.json is damaged. Restore it.') from None
        return found

    def numbers(self) -> np.ndarray:
        numbers = array.array("q")
        for stretch in filter(None, self.rows.split(",")):
            first, _, last = stretch.partition("-")
            numbers.extend(range(int(first), int(last or first) + 1))
        return np.array(numbers, np.int64)


def _spelled(numbers: np.ndarray) -> str:
    firsts = numbers[np.diff(numbers, prepend=-2) > 1]
    lasts = numbers[np.diff(numbers, append=np.iinfo(np.int64).max) > 1]
    return ",".join(f"{a}-{b}" if a < b else f"{a}" for a, b in zip(firsts, lasts, strict=True))


@dataclasses.dataclass(frozen=True)
class TrainingData:
    source: Source
    left_out: LeftOut
    # While these stay open, an evaluation need not read their files again.
    eval_sources: Sequence[Source] = ()

    @classmethod
    def of_new_run(
        cls,
        whole: Source,
        pattern: str,
        params: Params,
        eval_sets: Mapping[str, str | None] | None = None,
    ) -> Self:
        """`whole` is what `pattern` names, and `eval_sets` the parsed --eval_sets."""
        named = _sets_to_keep_out(pattern, named_sets(pattern, params, eval_sets or {}))
        members = [member.source for member in whole.members] or [whole]
        leaves = patterns.leaves(patterns.parse(pattern))
        checks = [
            [name for name, other in named.items() if _is_checked(leaf, len(member), other)]
            for leaf, member in zip(leaves, members, strict=True)
        ]
        wanted = {name: named[name] for name in named if any(name in own for own in checks)}
        opened = _open_sets(wanted, params)
        compared = [name for name in opened if not _is_apart(pattern, params, named[name])]
        keys = {name: input_keys(opened[name]) for name in compared}
        numbers, by_set, first = array.array("q"), dict.fromkeys(opened, 0), 0
        for member, names in zip(members, checks, strict=True):
            own, at = [name for name in names if name in keys], first
            for block in _keys_by_block(member) if own else ():
                found = [_is_among(block, keys[name]) for name in own]
                for name, of_set in zip(own, found, strict=True):
                    by_set[name] += int(of_set.sum())
                numbers.extend(at + np.flatnonzero(np.any(found, axis=0)))
                at += len(block)
            first += len(member)
        rising = np.array(numbers, np.int64)
        source, causes = whole.without(rising), {name: n for name, n in by_set.items() if n}
        _report(
            source, pattern, len(rising), {name: (named[name], n) for name, n in causes.items()}
        )
        unseen = [s.fingerprint() for n, s in opened.items() if all(n in own for own in checks)]
        return cls(source, LeftOut(_spelled(rising), causes, unseen), list(opened.values()))

    @classmethod
    def as_recorded(cls, whole: Source, facts: Mapping[str, Any]) -> Self | None:
        """Returns the rows that the run had, or None if the data has changed since."""
        left_out = LeftOut.of_run(facts)
        source = whole.without(left_out.numbers())
        is_same = "data" not in facts or facts["data"].get("fingerprint") == source.fingerprint()
        return cls(source, left_out) if is_same else None

    def continuing(self, facts: Mapping[str, Any]) -> Self:
        """Records that a run with these facts goes on with this data."""
        before, now = LeftOut.of_run(facts), self.left_out
        # The same rows remain if, say, a test file has since been put among the training files.
        if facts["data"].get("fingerprint") == self.source.fingerprint():
            unseen, has_changed = list(before.unseen_sets), before.data_has_changed
            unseen += [] if has_changed else [s for s in now.unseen_sets if s not in unseen]
        else:
            unseen, has_changed = [s for s in now.unseen_sets if s in before.unseen_sets], True
        left_out = dataclasses.replace(now, unseen_sets=unseen, data_has_changed=has_changed)
        return dataclasses.replace(self, left_out=left_out)


def named_sets(pattern: str, params: Params, eval_sets: Mapping[str, str | None]) -> dict[str, str]:
    """Maps the name of each evaluation set of a run that trains on `pattern` to its pattern."""
    holds_out = params.held_out_share and pattern == params.train_pattern
    dev = params.dev_pattern or (sources.held_out_pattern(params) if holds_out else "")
    named = {name: own for name, own in (("dev", dev), ("test", params.test_pattern)) if own}
    for name, own in eval_sets.items():
        if own and own not in named.values():
            named[f"{name} of --eval_sets" if name in ("dev", "test") else name] = own
    return named


def _sets_to_keep_out(pattern: str, named: Mapping[str, str]) -> dict[str, str]:
    """A set that names the training data itself is meant, unless it is the test set."""
    parsed = patterns.parse(pattern)
    trained = [parsed, *(parsed.members if isinstance(parsed, patterns.Mixture) else ())]
    return {n: own for n, own in named.items() if n == "test" or _parsed(own) not in trained}


def _parsed(pattern: str) -> patterns.Pattern | None:
    """A folder that does not exist yet has no kind. Opening it gives the message."""
    with contextlib.suppress(UserError):
        return patterns.parse(pattern)
    return None


def _is_checked(leaf: patterns.Pattern, rows: int, other: str) -> bool:
    """The original's corpora keep their published splits, so that scores can be compared."""
    public = {_corpus(patterns.parse(f"{name}-train")) for name in all_params.PUBLIC_CORPORA}
    if not isinstance(leaf, patterns.TfdsPattern) or _corpus(leaf) not in public:
        return True
    parsed = _parsed(other)
    if isinstance(parsed, patterns.TfdsPattern) and _corpus(parsed) == _corpus(leaf):
        shorter, longer = sorted([leaf.split, parsed.split], key=len)
        if not longer.startswith(shorter):  # train[90%:] lies within train.
            return False
    if rows > MOST_ROWS_REREAD and not isinstance(parsed, patterns.HeldOutPattern):
        _log.warning(
            f"{leaf.dataset} is too large to be searched for the inputs of "
            f"{saved.without_credentials(other)}, so it is trained on as published."
        )
    return rows <= MOST_ROWS_REREAD


def _corpus(parsed: patterns.Pattern) -> str:
    return re.split("[/:]", parsed.dataset)[0] if isinstance(parsed, patterns.TfdsPattern) else ""


def _is_apart(pattern: str, params: Params, other: str) -> bool:
    """Tells whether `other` is a held-out share that the inputs alone decide."""
    is_own = pattern == params.train_pattern and other == sources.held_out_pattern(params)
    is_split = all(map(sources.is_the_users, patterns.leaves(patterns.parse(pattern))))
    return is_own and is_split and not params.dev_group_field


def _open_sets(named: Mapping[str, str], params: Params) -> dict[str, Source]:
    opened = {}
    for name, pattern in named.items():
        try:
            opened[name] = sources.open_for_its_inputs(pattern, params)
        except UserError as error:
            if sources.has_its_files(pattern):
                raise UserError(
                    f"The {name} set is read first, to keep its inputs out of training. {error}"
                ) from None
            _log.warning(f"The inputs of the {name} set cannot be kept out of training. {error}")
    return {name: source for name, source in opened.items() if source}


def _report(source: Source, pattern: str, count: int, sets: Mapping[str, tuple[str, int]]) -> None:
    shown = saved.without_credentials
    where = " or ".join(f"{name} ({shown(own)})" for name, (own, _) in sets.items())
    for number, member in enumerate([member.source for member in source.members] or [source], 1):
        if not member:
            what = f"set {number} of " * bool(source.members) + shown(pattern)
            raise UserError(
                f"Every input of {what} is also in {where}, which leaves nothing to train on. "
                "Name other data for that set, or none. To score the training data itself, set "
                "dev_pattern to the same text as train_pattern, or pass --eval_sets=train."
            )
    if count:
        each = ", ".join(f"{n:,} in {name}" for name, (_, n) in sets.items())
        _log.warning(
            f"Leaving {count:,} examples of {shown(pattern)} out of training, since their inputs "
            f"are also in {where}" + f": {each}" * (len(sets) > 1) + "."
        )
