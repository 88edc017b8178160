"""The checkpoint that a model starts from: whether it fits, its weights and its vocabulary."""

import collections
import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from pegasus import files
from pegasus.backend.checkpoints import AVERAGE
from pegasus.checkpoints import store
from pegasus.checkpoints.hub import is_hub_model
from pegasus.checkpoints.hub.model import HubModel
from pegasus.checkpoints.run_directory import RunDirectory, run_of
from pegasus.checkpoints.store import Bundle, find_checkpoint
from pegasus.errors import UserError
from pegasus.models.architectures import build_model, is_built_in
from pegasus.models.encoder_decoder import EMBEDDING, STACKS, Derived, EncoderDecoder
from pegasus.models.interface import Model, WeightSpec
from pegasus.models.trainable import LORA_A, LORA_B, NEW_ROWS, last_rows, lora_names
from pegasus.params import overrides, resolver, schema
from pegasus.params.extensions import MODELS, OPTIMIZERS
from pegasus.params.fields import Value
from pegasus.params.schema import DEPTHS, INPUT_FORM, Params
from pegasus.text.vocabulary import Vocabulary, load_vocabulary, parse_vocabulary

_log = logging.getLogger(__name__)

_LAYER = re.compile(r"(encoder|decoder)/layer_(\d+)/")
_NOT_A_WEIGHT = re.compile(
    rf"^(loss_scale/|checksums/|{store.PROGRESS})|({AVERAGE}|{LORA_A}|{LORA_B}|{NEW_ROWS})$"
    rf"|^({store.STEP}|{store.EXAMPLES_SEEN}|{store.LORA_SCALE})$"
)
# A warm start may take only some of the weights.
_MAY_DIFFER_AT_FIRST = (*DEPTHS, "model_name")
_FIRST_INNER_KERNEL = "encoder/layer_0/ffn/dense/kernel"


@dataclasses.dataclass(frozen=True)
class InitialCheckpoint:
    """Where a model's first weights come from: a checkpoint, or a model of transformers."""

    tensors: Bundle | HubModel
    # With `shrink`, the checkpoint's layers that a stack starts from.
    kept_layers: Mapping[str, list[int]] = dataclasses.field(default_factory=dict)

    @classmethod
    def open(cls, location: str, flag: str = "--train_init_checkpoint") -> Self:
        if is_hub_model(location):
            return cls(HubModel(location))
        return cls(Bundle(find_checkpoint(location, flag)))

    @property
    def prefix(self) -> files.Path | None:
        return self.tensors.prefix if isinstance(self.tensors, Bundle) else None

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        """The run.json of the run that made the checkpoint, or {} if the original made it."""
        if isinstance(self.tensors, HubModel):
            return self.tensors.facts
        # A run.json beside a checkpoint of the original's describes a later resume.
        is_ours = store.EXAMPLES_SEEN in self.tensors.shapes
        return run_of(self.tensors.prefix).facts() if is_ours else {}

    @property
    def saved_params(self) -> dict[str, Any]:
        return dict(self.facts.get("params", {}))

    def adopt_architecture(self, params: Params) -> Params:
        """Replaces the preset's architecture by the checkpoint's. `check` judges the user's."""
        if "published" in self.facts:
            return resolver.with_published(params, self.saved_params, str(self.tensors))
        if self.saved_params:
            # The original's presets say for themselves what an input looks like.
            names = {*schema.architecture(), *(INPUT_FORM if params.fit_to_data else ())}
            if params.model_name not in MODELS.built_in():
                names.remove("model_name")  # A user's model may start from a built-in one.
            return resolver.with_checkpoint(params, self.saved_params, names)
        sizes = _sizes(self.tensors.shapes)
        result = resolver.with_checkpoint(params, sizes, sizes)
        if result.hidden_size != params.hidden_size and "num_heads" not in params.assigned:
            raise UserError(
                f"{self.tensors} has hidden_size={result.hidden_size}, and does not record its "
                "heads. Set num_heads. The published PEGASUS models have hidden_size / 64."
            )
        return result

    def check(self, params: Params, vocabulary: Vocabulary, strict: bool) -> None:
        """Refuses params that do not fit. `strict=False` allows missing or extra layers."""
        values = self.saved_params if strict else resolver.extended(self.saved_params, params)
        before = params.replace(add_tokens=self.saved_params.get("add_tokens", ""))
        if before.added_tokens != params.added_tokens:
            if strict:
                raise UserError(
                    f"{self.tensors} has add_tokens={overrides.spell(before.add_tokens)}. Set it "
                    "so. To add tokens, pass the model as --train_init_checkpoint of a new run."
                )
            vocabulary = parse_vocabulary(vocabulary.model, before, "The vocabulary")
        model = build_model(params, vocabulary.num_ids)
        specs = model.weight_specs()
        _check_fit(self.tensors, values, bool(self.saved_params), params, specs, strict)
        if store.EXAMPLES_SEEN in self.tensors.shapes and not self.facts and is_built_in(model):
            ours, its = (
                {_LAYER.sub(r"\1/layer_0/", name) for name in names}
                for names in (specs, _weight_names(self.tensors))
            )
            if its - ours:
                raise UserError(
                    f"{self.tensors} has {min(its - ours)}, so it is of another architecture. "
                    "Copy its run's run.json beside it."
                )

    def is_published(self, params: Params) -> bool:
        """Tells whether a model with these params starts as one of the hub, but for new tokens."""
        if not (isinstance(self.tensors, HubModel) and self.tensors.is_on_the_hub):
            return False
        # An adapter with new tokens holds whole tables, which must mean the same to the base.
        tables = (name for name in self.tensors.shapes if name.endswith("/weights"))
        if params.added_tokens and any(map(self.tensors.is_rescaled, tables)):
            return False
        names = set(schema.architecture()) - {"add_tokens"}
        return all(self.saved_params.get(name) == getattr(params, name) for name in names)

    def shrunk(self, params: Params) -> Self:
        """Chooses evenly spaced layers from the first to the last (Shleifer and Rush, 2020)."""
        depths, kept = layer_counts(self.tensors.shapes), {}
        for stack, name in zip(STACKS, DEPTHS, strict=True):
            had, wanted = depths[name], getattr(params, name)
            if wanted > had:
                raise UserError(f"shrink cannot add layers. Set {name} to {had} or less.")
            if wanted < had:
                kept[stack] = [int(n + 0.5) for n in np.linspace(0, had - 1, wanted)]
                chosen = ", ".join(map(str, kept[stack]))
                _log.info("The %s starts from layers %s of the %d.", stack, chosen, had)
        if not kept:
            raise UserError(
                f"shrink would do nothing, since {self.tensors} has as many layers as the model. "
                f"Set num_decoder_layers below {depths['num_decoder_layers']}, or remove shrink."
            )
        return dataclasses.replace(self, kept_layers=kept)

    @functools.cached_property
    def _sources(self) -> dict[str, str]:
        """Maps the model's name for each weight that the checkpoint offers to the checkpoint's."""
        found = {}
        for name in _weight_names(self.tensors):
            layer = _LAYER.match(name)
            if not (layer and (kept := self.kept_layers.get(layer[1]))):
                found[name] = name
            elif int(layer[2]) in kept:
                found[f"{layer[1]}/layer_{kept.index(int(layer[2]))}/{name[layer.end() :]}"] = name
        return found

    def weight(self, name: str, model: Model, rng: np.random.Generator) -> np.ndarray | None:
        """Returns the value that a warm start gives a weight, or None if it is left random."""
        if name in self._sources:
            value = merged_weight(self.tensors, self._sources[name])
            return _grown(value, model.weight_specs()[name].shape, rng)
        source = _derived(model).get(name)
        if source and source.name in self._sources:
            return source.change(merged_weight(self.tensors, self._sources[source.name]), rng)
        return None

    def new_rows(self, model: Model, resumed: bool) -> dict[str, tuple[int, ...]]:
        """Returns the shape of what the run's own added tokens put at the end of each matrix."""
        shapes, found = self.tensors.shapes, {}
        for name, spec in model.weight_specs().items():
            had = shapes.get(self._sources.get(name, ""), spec.shape)
            if resumed and name + NEW_ROWS in shapes:
                found[name] = shapes[name + NEW_ROWS]
            elif had != spec.shape and len(had) > 1:
                found[name] = tuple(n - old or n for n, old in zip(spec.shape, had, strict=True))
        return found

    def report_warm_start(self, model: Model) -> None:
        wanted, offered = set(model.weight_specs()), set(self._sources)
        counts = len(wanted & offered), len(wanted)
        _log.info("Warm start: loaded %d of %d weights from %s.", *counts, self.tensors)
        derived = {new for new, old in _derived(model).items() if old.name in offered} - offered
        if derived:
            _log.info("%d more were made from those.", len(derived))
        if random := wanted - offered - derived:
            _log.warning("Not in the checkpoint, so left random: %s.", _by_layer(random))
        if offered - wanted:
            _log.warning("Not in the model, so not loaded: %s.", _by_layer(offered - wanted))
        if layer_counts(offered) - layer_counts(wanted):
            _log.info("The first layers were taken. shrink=true would take evenly spaced ones.")


def find_vocabulary(
    params: Params, initial: InitialCheckpoint | None, run: RunDirectory | None = None
) -> Vocabulary | None:
    """Looks at vocab_filename, the run and the checkpoint, and requires that they agree.

    Returns None only if there is no checkpoint, in which case a vocabulary can be trained.
    """
    paths = [files.user_path(params.vocab_filename)] if params.vocab_filename else []
    runs = [run] if run else []
    # Beside a checkpoint that is not ours, vocab.model may belong to another model.
    if initial and initial.prefix and (not paths or initial.saved_params):
        runs.append(run_of(initial.prefix))
    paths += filter(None, (each.vocabulary_file() for each in runs))
    found = {str(path): load_vocabulary(path, params) for path in dict.fromkeys(paths)}
    tensors = initial.tensors if initial else None
    own = tensors.vocabulary(params) if isinstance(tensors, HubModel) else None
    if own:
        found[str(tensors)] = own
    if tensors and not found:
        file = "vocab.model" if isinstance(tensors, Bundle) else "spiece.model or tokenizer.json"
        raise UserError(
            f"{tensors} has no {file} beside it. Set vocab_filename to the SentencePiece model "
            "or tokenizer.json that it was trained with."
        )
    for (first, vocabulary), (other, its) in itertools.pairwise(found.items()):
        if vocabulary.pieces() != its.pieces():
            fix = "Remove vocab_filename" if params.vocab_filename else "Remove it"
            raise UserError(
                f"{first} is a different vocabulary from {other}. {fix}, or choose another "
                "--model_dir."
            )
    # A hub model's own has the settings of its tokenizer_config.json too.
    return own or next(iter(found.values()), None)


def _sizes(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """Returns the params that the shapes of a checkpoint give away."""
    sizes = dict(layer_counts(shapes))
    for param, name in (("hidden_size", EMBEDDING), ("filter_size", _FIRST_INNER_KERNEL)):
        if len(shapes.get(name, ())) == 2:
            sizes[param] = shapes[name][1]
    return sizes


def _derived(model: Model) -> Mapping[str, Derived]:
    return model.derived_weights() if isinstance(model, EncoderDecoder) else {}


def _grown(value: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Adds the rows of new tokens. They are drawn like the old ones, so that each is its own."""
    if value.ndim == 1:  # Their biases are zero, as when transformers resizes a model.
        return np.pad(value, (0, shape[0] - len(value)))
    for axis, (old, new) in enumerate(zip(value.shape, shape, strict=True)):
        if old < new:
            noise = rng.standard_normal((*shape[:axis], new - old, *shape[axis + 1 :]), np.float32)
            rows = value.mean(axis, keepdims=True) + noise * value.std(axis, keepdims=True)
            return np.concatenate([value, rows], axis)
    return value


def merged_weight(checkpoint: store.Checkpoint, name: str, suffix: str = "") -> np.ndarray:
    """Reads a weight, with its new rows and LoRA's product. A frozen weight is its own average."""
    stored = name + suffix if name + suffix in checkpoint.shapes else name
    value = checkpoint.read(stored).astype(np.float32, copy=False)
    if name + NEW_ROWS in checkpoint.shapes:
        value, rows = value.copy(), checkpoint.read(name + NEW_ROWS + suffix)
        value[last_rows(rows.shape)] = rows
    if (pair := lora_names(name))[0] not in checkpoint.shapes:
        return value
    a, b = (checkpoint.read(each + suffix) for each in pair)
    return np.asarray(value + float(checkpoint.read(store.LORA_SCALE)) * (a @ b))


def _check_fit(
    checkpoint: store.Checkpoint,
    saved: Mapping[str, Any],
    is_recorded: bool,
    params: Params,
    specs: Mapping[str, WeightSpec],
    strict: bool,
) -> None:
    """Names the params to change. `saved` are those that the checkpoint calls for."""
    shapes = checkpoint.shapes
    if not specs.keys() & shapes.keys():
        raise UserError(
            f"{checkpoint} holds none of the model's weights (it has "
            f"{', '.join(sorted(shapes)[:3])}, ...). Use a PEGASUS checkpoint."
        )
    made_as = saved.get("model_name", "transformer")
    wanted: dict[str, Value] = {
        name: saved[name]
        for name in schema.architecture()
        if name in saved and (strict or name not in _MAY_DIFFER_AT_FIRST)
    }
    if {made_as, params.model_name} <= MODELS.built_in().keys():
        wanted["model_name"] = made_as
    if strict:
        wanted.pop("add_tokens", None)  # The tokens agree, however they are spelled.
        wanted |= layer_counts(shapes)
    changes = {k: (getattr(params, k), v) for k, v in wanted.items() if v != getattr(params, k)}
    for name in sorted(specs.keys() & shapes.keys()):
        axes = specs[name].axes
        wrong = {
            a.param: (a.size, n) for a, n in zip(axes, shapes[name], strict=False) if a.size != n
        }
        if len(axes) != len(shapes[name]) or (wrong.keys() & wanted.keys() and not changes):
            raise UserError(
                f"{checkpoint} has {name} in the shape {shapes[name]}, not {specs[name].shape}. "
                "Use a whole checkpoint of this architecture."
            )
        changes |= {param: sizes for param, sizes in wrong.items() if param not in wanted}
    if changes:
        fixes = ", ".join(_fix(param, *values) for param, values in changes.items())
        heads = "" if is_recorded else " Check num_heads too, which it does not record."
        elsewhere = " Or choose another --model_dir." if strict else ""
        raise UserError(f"{checkpoint} is another model. Set {fixes}.{heads}{elsewhere}")


def _weight_names(checkpoint: store.Checkpoint) -> set[str]:
    slots = tuple(slot for entry in OPTIMIZERS.all().values() for slot in entry.function.slots)
    return {n for n in checkpoint.shapes if not (n.endswith(slots) or _NOT_A_WEIGHT.search(n))}


def _by_layer(names: Iterable[str]) -> str:
    groups = collections.defaultdict(list)
    for name in sorted(names):
        layer = _LAYER.match(name)
        groups[layer[0] if layer else name].append(name)
    return ", ".join(
        members[0] if len(members) == 1 else f"{len(members)} weights of {group.rstrip('/')}"
        for group, members in groups.items()
    )


def layer_counts(names: Iterable[str]) -> collections.Counter[str]:
    layers = {match.groups() for match in map(_LAYER.match, names) if match}
    return collections.Counter(f"num_{stack}_layers" for stack, _ in sorted(layers))


def _fix(param: str, given: Value, wanted: Value) -> str:
    if param == "vocab_filename":
        return f"vocab_filename to its own vocabulary of {wanted:,} ids (not {given:,})"
    return f"{param}={overrides.spell(wanted)} (not {overrides.spell(given)})"
