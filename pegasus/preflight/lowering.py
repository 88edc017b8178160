"""Runs in the toolchain: turns the trainer's own step into HLO, with TensorFlow's TPU kernels."""

import json
import pathlib
import sys
from collections.abc import Callable
from typing import Any

from pegasus.backend import ops, tf
from pegasus.backend.loop import SCALARS_SPEC
from pegasus.backend.tensorflow.loop import tensor_specs
from pegasus.inference.search import Search
from pegasus.models.architectures import build_model, decoding_signature, for_decoding
from pegasus.models.interface import Model
from pegasus.models.trainable import count, most_new_rows
from pegasus.params import extensions, saved
from pegasus.params.schema import Params
from pegasus.preflight import padded_layout
from pegasus.training.step import Replica, Step

# A function, its arguments, and how many of the first tensors among those it replaces.
Program = tuple[Callable[..., Any], list[Any], int]


def training(
    model: Model,
    params: Params,
    num_shards: int,
    devices: int,
    compiled: int,
    teacher: Model | None = None,
) -> Program:
    """Returns the training step, in the largest shape that a run with these params can have."""
    step = Step(
        model, params, params.batch_size * num_shards, teacher, most_new_rows(model, params)
    )
    replica = Replica(step, padded_layout(params, step.global_batch_size, devices), devices)

    def all_reduce(tensor: tf.Tensor) -> tf.Tensor:
        # The op that TPUStrategy emits.
        return tf.raw_ops.CrossReplicaSum(input=tensor, group_assignment=[list(range(compiled))])

    def take_step(*arguments: Any) -> Any:
        state, share, scalars = arguments
        totals = tf.nest.map_structure(all_reduce, replica.accumulate(state, share, scalars))
        changed, figures = replica.update(state, totals, scalars)
        return {**state, **changed}, figures

    return (
        take_step,
        [replica.state_spec, replica.share_spec, SCALARS_SPEC],
        len(replica.state_spec),
    )


def decoding(model: Model, params: Params) -> Program:
    search = Search.from_params(for_decoding(model, params, "TPU", "tensorflow"), params)
    rows = params.examples_at_once
    inputs = (tf.TensorSpec(s, tf.int32) for s in ([rows, params.input_width], [rows], [rows]))
    return search.whole, [decoding_signature(model, params.compute_type), *inputs], 0


def main() -> None:
    request = json.load(sys.stdin)
    extensions.import_modules(request["modules"])
    params = saved.restored(request["params"])
    model = build_model(params, request["num_ids"])
    if request["step"] == "training":
        teacher = request.get("teacher")
        teacher = teacher and build_model(saved.restored(teacher), request["num_ids"])
        sizes = request["num_shards"], request["devices"], request["compiled_devices"]
        function, specs, donated = training(model, params, *sizes, teacher)
    else:
        function, specs, donated = decoding(model, params)
    specs = tensor_specs(specs)

    @tf.function(jit_compile=True, autograph=False)
    def flat(*tensors: tf.Tensor) -> Any:
        return tf.nest.flatten(function(*tf.nest.pack_sequence_as(specs, tensors)))

    with ops.matmul_precision(params.matmul_precision):
        lowered = flat.experimental_get_compiler_ir(*tf.nest.flatten(specs))
    pathlib.Path(request["hlo"]).write_bytes(lowered(stage="hlo_serialized", platform_name="TPU"))
    size = count(model.weight_specs().values())
    print(json.dumps({"parameters": size, "donated": donated}))


if __name__ == "__main__":
    main()
