"""What `pegasus data` prints about a data set."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from pegasus.data.blocks import Source
from pegasus.data.survey import LONGEST_MEASURED, Lengths, Survey

_PERCENTILES = (0, 5, 25, 50, 75, 95, 99, 100)
_BAR_WIDTH = 40


def figures(source: Source, survey: Survey, others: Mapping[str, Source]) -> dict[str, Any]:
    skipped = [part.file.index.skipped for part in source.parts]
    total = sum(member.weight for member in source.members)
    return {
        "examples": survey.examples,
        "skipped_empty": sum(one.empty for one in skipped),
        "skipped_bad": sum(one.bad for one in skipped),
        "mixture": [{"examples": len(m.source), "share": m.weight / total} for m in source.members],
        "duplicates": survey.duplicates,
        "targets_equal_to_inputs": survey.copies,
        "documents": survey.documents,
        "documents_of_one_sentence": survey.one_sentence,
        "documents_without_punctuation": survey.unpunctuated,
        "filtered": survey.filtered,
        "sets": {
            name: {"examples": len(other), "also_in_train": survey.overlap(other)}
            for name, other in others.items()
        },
        "inputs": _side(survey.inputs),
        "targets": _side(survey.targets),
    }


def lines(found: Mapping[str, Any]) -> Iterator[str]:
    def counted(label: str, count: int, of: int = found["examples"]) -> str:
        return f"{label:32}{count:>11,}  {count / of:6.1%}"

    yield f"{'Training examples':32}{found['examples']:>11,}"
    for task, member in enumerate(found["mixture"]):
        yield f"  of set {task:<23}{member['examples']:>11,}  {member['share']:6.1%} of each step"
    yield counted("  duplicates of an earlier input", found["duplicates"])
    yield counted("  targets equal to their inputs", found["targets_equal_to_inputs"])
    if found["documents"] or found["filtered"]:
        yield counted("  documents, with no target", found["documents"])
        yield counted("    of one sentence", found["documents_of_one_sentence"])
        yield counted("    without punctuation", found["documents_without_punctuation"])
        yield counted("  filtered out in epoch 1", found["filtered"])
    yield f"{'Skipped as empty':32}{found['skipped_empty']:>11,}"
    yield f"{'Skipped as malformed':32}{found['skipped_bad']:>11,}"
    for name, other in found["sets"].items():
        yield f"{f'Examples in {name}':32}{other['examples']:>11,}"
        yield counted("  overlap with train", other["also_in_train"], other["examples"])

    sides = {"input": found["inputs"], "target": found["targets"]}
    heads = ["min", *(f"p{percent}" for percent in _PERCENTILES[1:-1]), "max"]
    yield f"\n{'Length in ids':14}{''.join(f'{head:>7}' for head in heads)}  truncated  unknown"
    for name, side in sides.items():
        lengths = "".join(f"{_length(n):>7}" for n in side["percentiles"].values())
        yield f"{f'{name}s':14}{lengths}{side['truncated_share']:11.1%}{side['unknown_share']:9.2%}"
    for name, side in sides.items():
        yield f"\n{name.capitalize()} lengths"
        tallest = max(side["histogram"].values())
        for bounds, share in side["histogram"].items():
            yield f"{bounds:>13} {share:6.1%} {'#' * round(_BAR_WIDTH * share / tallest)}".rstrip()
    cover = ",".join(
        f"max_{name}_len={_length(side['percentiles']['95'])}" for name, side in sides.items()
    )
    now = " and ".join(str(side["limit"]) for side in sides.values())
    yield f"\n{cover} would cover 95% of each. They are {now}."


def _side(lengths: Lengths) -> dict[str, Any]:
    first, last = ((lengths.percentile(percent) - 1).bit_length() for percent in (0, 100))
    bounds = [2**power // 2 for power in range(first, last + 2)]
    return {
        "limit": lengths.limit,
        "percentiles": {str(percent): lengths.percentile(percent) for percent in _PERCENTILES},
        "histogram": {
            f"{low + 1}-{high}": lengths.share_between(low, high)
            for low, high in itertools.pairwise(bounds)
        },
        "truncated_share": lengths.truncated_share,
        "unknown_share": lengths.unknown_share,
    }


def _length(ids: int) -> str:
    return f"{ids}{'+' * (ids >= LONGEST_MEASURED)}"
