"""What a case's process is told, and how it answers. Peers import it, so it needs no `pegasus`."""

import json
import os
import pathlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

UNTIMED_STEPS = 3

Figures = dict[str, Any]


class Job(NamedTuple):
    task: str
    lengths: str
    batches: int
    device: str
    tiny: bool
    values: dict[str, Any]  # Of every param.


def serve(measure: Callable[[Job], Figures]) -> None:
    figures = measure(Job(*json.loads(sys.argv[1])))
    pathlib.Path(sys.argv[2]).write_text(json.dumps(figures))
    sys.stdout.flush()
    os._exit(0)  # The next case is waiting, and a library may take seconds to shut down.
