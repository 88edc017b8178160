"""Answers requests for summaries over HTTP, by the protocol of the Hugging Face hub.

Usage: pegasus serve --model_dir=DIR [--port=8000]
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

from absl import flags

from pegasus import environment
from pegasus.api.request import Selection
from pegasus.backend.options import DeviceOptions
from pegasus.bin import _flags, _program
from pegasus.serving.batching import Batcher

FLAGS = flags.FLAGS


def define_flags() -> None:
    _flags.define_checkpoint_flags()
    _flags.define_options(DeviceOptions)
    flags.DEFINE_string(
        "host", "127.0.0.1", "The address to listen on. Any but loopback needs PEGASUS_API_KEY."
    )
    flags.DEFINE_integer("port", 8000, "The port. 0 takes a free one.", 0, 65535)


def run(_: list[str]) -> None:
    options = _flags.device_options()
    for library in ("prometheus_client", "starlette", "uvicorn"):
        environment.require_extra(library, "serve", "Serving")
    from pegasus.serving.server import serve

    model = Selection(_flags.request(), _flags.checkpoint_selector(best=FLAGS.best), options)
    model.selector.say_if_another_is_best(model.place)
    serve(FLAGS.host, FLAGS.port, lambda: Batcher(model.trained, model.device))


main = _program.Program(define_flags, run)
if __name__ == "__main__":
    main.run_as_process()
