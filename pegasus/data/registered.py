"""Data sets that users register."""

import re
from collections.abc import Iterator

from pegasus.data.records import Document, TextPair
from pegasus.errors import UserError
from pegasus.params import extensions
from pegasus.params.pretrain_params import PretrainParams
from pegasus.params.schema import Params


def rows(name: str, rest: str, params: Params) -> Iterator[TextPair]:
    generate, what = extensions.DATASETS.find(name).given(params.values()), f'The data set "{name}"'
    with extensions.blamed(what):
        for number, pair in enumerate(generate(rest), 1):
            if isinstance(params, PretrainParams) and _is_text(pair):
                yield Document(pair)
                continue
            if not isinstance(pair, tuple | list) or [_is_text(t) for t in pair] != [True] * 2:
                raise UserError(
                    f"{what} gave {pair!r:.80} as example {number}. Yield (input, target) strings."
                )
            yield TextPair(*pair)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)
