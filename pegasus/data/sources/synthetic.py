"""A generated corpus for the demo: short notices, each with one fact among filler."""

import itertools
import random
import zlib
from collections.abc import Iterator

from pegasus.data.formats import TextPair

_SIZES = {"train": 20_000, "validation": 200, "test": 200}
_SLOTS = {
    "place": "library museum station harbour market theatre stadium bakery hospital school",
    "city": "Oslo Lima Cairo Dublin Tokyo Madrid Sydney Boston Vienna Nairobi Lisbon Seoul",
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "cause": "storm flood strike fire",
}
# Each headline, and the ways that a notice states it.
_FACTS = {
    "{city} {place} closed until {day}": [
        "After the {cause}, the {place} in {city} will stay shut until {day}.",
        "Nobody can enter the {city} {place} before {day} because of the {cause}.",
    ],
    "New {place} opens in {city} on {day}": [
        "Building work is over, and {city} gets its new {place} on {day}.",
        "On {day} the doors of a brand-new {place} will open in {city}.",
    ],
    "{city} {place} hit by {cause}": [
        "A {cause} on {day} did serious harm to the {place} in {city}.",
        "In {city}, the {place} is counting the cost of the {cause} last {day}.",
    ],
    "{city} {place} needs more staff": [
        "The {place} in {city} is short of workers and starts hiring on {day}.",
        "Too few people work at the {city} {place}, so jobs are on offer.",
    ],
}
_FILLER = [
    "The council thanks everyone for their patience.",
    "More details will follow soon.",
    "This notice replaces the earlier one.",
    "Buses will run as usual.",
    "Questions can be sent to the front desk.",
    "The weather is expected to stay mild.",
    "Please share this with your neighbours.",
    "A report is due later this year.",
]


def generate(split: str) -> Iterator[TextPair]:
    """Yields the same examples each time. No headline occurs in two splits."""
    rng = random.Random(split)
    pairs = (_notice(rng) for _ in itertools.count())
    own = (pair for pair in pairs if _split_of(pair.targets) == split)
    return itertools.islice(own, _SIZES[split])


def _notice(rng: random.Random) -> TextPair:
    slots = {name: rng.choice(words.split()) for name, words in _SLOTS.items()}
    headline = rng.choice(list(_FACTS))
    sentences = [rng.choice(_FACTS[headline]), *rng.sample(_FILLER, rng.randint(1, 3))]
    rng.shuffle(sentences)
    return TextPair(" ".join(sentences).format(**slots), headline.format(**slots))


def _split_of(headline: str) -> str:
    return {0: "validation", 1: "test"}.get(zlib.crc32(headline.encode()) % 20, "train")
