"""Whether a checkpoint's weights are those of a model."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pegasus.checkpoints import bundles
from pegasus.errors import UserError
from pegasus.models.interface import WeightSpec
from pegasus.params import overrides
from pegasus.params.fields import Value
from pegasus.params.schema import ARCHITECTURE, Params

_LAYER = re.compile(r"(encoder|decoder)/layer_(\d+)/")
_NOT_A_WEIGHT = re.compile(
    rf"(/(Adafactor|Adam)(_1)?|{bundles.AVERAGE})$|^(loss_scale/|Adam/|{bundles.PROGRESS})"
    rf"|^({bundles.STEP}|{bundles.EXAMPLES_SEEN})$"
)
# A warm start may take only some of the weights.
_MAY_DIFFER_AT_FIRST = ("num_encoder_layers", "num_decoder_layers", "model_name")


def check(
    checkpoint: bundles.Checkpoint,
    saved: Mapping[str, Any],
    params: Params,
    specs: Mapping[str, WeightSpec],
    whole: bool,
) -> None:
    """Names the params to change. `saved` are those of the checkpoint, if it has any."""
    shapes = checkpoint.shapes
    if not specs.keys() & shapes.keys():
        raise UserError(
            f"{checkpoint} holds none of the model's weights (it has "
            f"{', '.join(sorted(shapes)[:3])}, ...). Use a PEGASUS checkpoint."
        )
    made_as = saved.get("model_name", "transformer")
    wanted: dict[str, Value] = {
        name: saved[name]
        for name in ARCHITECTURE
        if name in saved and (whole or name not in _MAY_DIFFER_AT_FIRST)
    }
    if params.is_another_built_in_model(made_as):
        wanted["model_name"] = made_as
    if whole:
        wanted |= _layer_counts(shapes)
    changes = {k: (getattr(params, k), v) for k, v in wanted.items() if v != getattr(params, k)}
    for name in sorted(specs.keys() & shapes.keys()):
        axes = specs[name].axes
        wrong = {
            a.param: (a.size, n) for a, n in zip(axes, shapes[name], strict=False) if a.size != n
        }
        if len(axes) != len(shapes[name]) or (wrong.keys() & wanted.keys() and not changes):
            raise UserError(
                f"{checkpoint} has {name} in the shape {shapes[name]}, not {specs[name].shape}. "
                "Use a whole checkpoint of PEGASUS or T5."
            )
        changes |= {param: sizes for param, sizes in wrong.items() if param not in wanted}
    if changes:
        fixes = ", ".join(_fix(param, *values) for param, values in changes.items())
        heads = "" if saved else " Check num_heads too, which it does not record."
        elsewhere = " Or choose another --model_dir." if whole else ""
        raise UserError(f"{checkpoint} is another model. Set {fixes}.{heads}{elsewhere}")


def weights_of(checkpoint: bundles.Checkpoint) -> set[str]:
    return {name for name in checkpoint.shapes if not _NOT_A_WEIGHT.search(name)}


def by_layer(names: Iterable[str]) -> str:
    groups = collections.defaultdict(list)
    for name in sorted(names):
        layer = _LAYER.match(name)
        groups[layer[0] if layer else name].append(name)
    return ", ".join(
        members[0] if len(members) == 1 else f"{len(members)} weights of {group.rstrip('/')}"
        for group, members in groups.items()
    )


def _layer_counts(names: Iterable[str]) -> dict[str, int]:
    layers = {match.groups() for match in map(_LAYER.match, names) if match}
    return collections.Counter(f"num_{stack}_layers" for stack, _ in sorted(layers))


def _fix(param: str, given: Value, wanted: Value) -> str:
    if param == "vocab_filename":
        return f"vocab_filename to its own vocabulary of {wanted:,} ids (not {given:,})"
    return f"{param}={overrides.spell(wanted)} (not {overrides.spell(given)})"
