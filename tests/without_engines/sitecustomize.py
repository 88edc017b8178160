"""With this folder on PYTHONPATH, a program that imports an engine ends at once, with status 9."""

import os
import sys


def _watch(event, arguments):
    if event == "import" and arguments[0] in ("tensorflow", "jax"):
        os._exit(9)


sys.addaudithook(_watch)
