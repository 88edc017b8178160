"""Decides the value of each param. Each stage below works on the result of the one before.

1. `requested`: the preset or a run's own params, then the config, then the overrides.
2. `with_checkpoint`: the starting checkpoint brings its architecture. On a resume, `with_run` comes
   first, and keeps what the run chose when it began. `with_objective` follows, for training.
3. `training/fitting.py`: a new run takes what is still unset from its data.
4. `on_device`: the device decides what `precision=auto` means.

Only the first stage changes a value that the user has set.
"""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pegasus.errors import UserError, suggest
from pegasus.params import extensions, overrides, schema
from pegasus.params.extensions import EVALUATION_PREFIX, MODELS, PRESETS
from pegasus.params.fields import Param, Value
from pegasus.params.schema import CHECKPOINT, CONFIG, DEPTHS, INPUT_FORM, LENGTHS, OVERRIDES, Params

Texts = Mapping[str, str]

# The original's spellings of other params.
SPELLINGS = {
    "max_output_len": Param(1, "", limit=2**20, name="max_output_len", use="shared"),
    "use_bfloat16": Param(False, "", name="use_bfloat16"),
}
_FINE_TUNE = f"{schema.PRESET} fine_tune"
_EXCLUSIVE = [("train_steps", "num_epochs"), ("precision", "use_bfloat16")]
_PUBLIC_SOURCE = re.compile(r"synthetic:|tfds(_transformed)?:[^-]+-")


@dataclasses.dataclass(frozen=True)
class Config:
    """A config file. `train` and `eval` hold the params that may differ between the two."""

    base: str = ""
    values: Sequence[Texts] = ()  # The other params of each section.
    train: Texts = dataclasses.field(default_factory=dict)
    eval: Texts = dataclasses.field(default_factory=dict)


class AssignableParams(Params):
    """The params that a program gets from a preset, and may change before it uses them."""

    def __init__(self, params: Params) -> None:
        vars(self).update(vars(params))

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).update(vars(assign(self, {name: value}, schema.PROGRAM)))

    @property
    def use_bfloat16(self) -> bool:
        return self.precision == "bfloat16"


def requested(base: str | Params, texts: Texts, config: Config | None = None) -> Params:
    """`base` is a preset's name or a stored model's params, and `texts` are the overrides."""
    config = config or Config()
    if isinstance(base, str) and PRESETS.is_a_users(base):
        params = _of_a_users_preset(base, texts, config)
    else:
        params = _layered(preset(base)() if isinstance(base, str) else base, texts, config)
    named = {*texts, *["max_target_len"] * ("max_output_len" in texts)}
    named |= {"precision"} if "use_bfloat16" in texts else set()
    for name, value in parsed({n: t for n, t in config.train.items() if n not in named}).items():
        if (other := EVALUATION_PREFIX + name) not in vars(params):
            params = params.replace(params.origins.get(name, ""), **{other: params[name]})
        params = params.replace(CONFIG, **{name: value})
    own = {EVALUATION_PREFIX + name: t for name, t in config.eval.items() if name not in named}
    return params.replace(CONFIG, **parsed({n: t for n, t in own.items() if n not in named}))


def preset(name: str) -> Any:
    if name not in (known := PRESETS.all()):
        raise UserError(
            f'There is no preset "{name}". {suggest(name, known)} `pegasus params` lists them.'
        )
    return known[name].function


def _layered(params: Params, texts: Texts, config: Config) -> Params:
    for section in config.values:
        params = override(params, section, CONFIG)
    return override(params, texts, OVERRIDES)


def _of_a_users_preset(name: str, texts: Texts, config: Config) -> Params:
    """The function takes an override string, and may derive other params from what that holds."""
    entry, known = PRESETS.find(name), schema.declarations() | SPELLINGS
    asked = _layered(Params(pretrains=True), {n: t for n, t in texts.items() if n in known}, config)
    of_config = {n: asked[n] for n, origin in asked.origins.items() if origin.startswith(CONFIG)}
    with extensions.blamed(f'The preset "{name}"'):
        params = entry.given(vars(asked))(overrides.join({**of_config, **texts}))
    if not isinstance(params, Params):
        raise UserError(f'The preset "{name}" gave {params!r:.40}. Return the params.')
    own = {n: vars(asked).get(n, param.default) for n, param in entry.params.items()}
    kept = {n: value for n, value in of_config.items() if vars(params).get(n) == value}
    return params.replace(schema.PRESET, **own).replace(CONFIG, **kept)


def declaration(name: str) -> Param:
    return SPELLINGS.get(name) or schema.declaration(name, SPELLINGS)


def parsed(texts: Texts) -> dict[str, Value]:
    return {name: declaration(name).parsed(text) for name, text in texts.items()}


def override(params: Params, texts: Texts, origin: str = OVERRIDES) -> Params:
    """Applies overrides or a config's section, which say a little more than assignments do."""
    values = parsed(texts)
    is_forced = "max_output_len" in values
    if is_forced:
        length = values.pop("max_output_len")
        values.setdefault("max_target_len", length)
    # Summaries are as long as the targets, unless the user has said otherwise.
    if "max_target_len" in values and (
        is_forced or params.origins.get("max_decode_len") not in schema.OF_THE_USER
    ):
        length = length if is_forced else values["max_target_len"]
        params = params.replace(f"{origin}, by max_target_len", max_decode_len=length)
    # A plain name is meant for evaluation too.
    return assign(params.without(EVALUATION_PREFIX + name for name in values), values, origin)


def assign(params: Params, values: Mapping[str, Any], origin: str) -> Params:
    """Sets the values, and what follows from them."""
    for name, other in _EXCLUSIVE:
        if values.get(name) and values.get(other):
            raise UserError(f"Both {name} and {other} are set. Keep one.")
    for name, value in values.items():
        follows = _implied(params, name, declaration(name).checked(value))
        params = params.replace(f"{origin}, by {name}", **follows)
    return params.replace(origin, **{n: v for n, v in values.items() if n != "use_bfloat16"})


def _implied(params: Params, name: str, value: Value) -> dict[str, Value]:
    if name in ("train_steps", "num_epochs") and value:
        return {"num_epochs" if name == "train_steps" else "train_steps": 0}
    if name == "use_bfloat16" and value:  # The original decoded as it would without it.
        return {"precision": "bfloat16", "eval.precision": vars(params).get("eval.precision", "")}
    if name == "use_bfloat16" and params.origins.get("precision") not in schema.OF_THE_USER:
        return {"precision": ""}
    model = MODELS.built_in().get(str(value)) if name == "model_name" else None
    if model and "encoder" not in model.function.stacks:
        return {"num_encoder_layers": 0}
    # A public corpus's dev and test sets say nothing about a model of other data.
    source = _PUBLIC_SOURCE.match(params.train_pattern) if name == "train_pattern" else None
    if source and source[0].removesuffix("-") not in str(value):
        sets = {"dev_pattern", "test_pattern"} - params.assigned
        return {other: "" for other in sets if params[other].startswith(source[0])}
    return {}


# A value that some presets have, and the values of a saved run that it does not replace.
_FOR_NEW_RUNS: dict[str, tuple[Value, tuple[Value, ...]]] = {
    "precision": ("auto", ("", "float32")),
    "attention_dropout": (0.0, (-1.0,)),
    "target_lists": ("auto", ("sentences",)),
    "end_cut_targets": (False, (True,)),
    "parser_sentence_end": ("unicode", ("pegasus",)),
}
COLUMN_NAMES = ("input_field", "input_template", "target_field", "reference_fields")
_FITTED = (
    *(*LENGTHS, "no_repeat_ngram_size", "search_rules", "force_eos"),
    *("beam_start", "beam_early_stopping", "unfinished_beams_compete"),
)


def with_run(params: Params, saved: Mapping[str, Any]) -> Params:
    """Keeps what a run had, where only a preset or a default asks for something else."""
    params, kept = _with_saved_tokens(params, saved), {}
    if params.fit_to_data and saved.get("fit_to_data"):
        params = params.fill(schema.RUN, {name: saved[name] for name in _FITTED})
    for name, (of_presets, of_runs) in _FOR_NEW_RUNS.items():
        if vars(params).get(name) == of_presets and _saved(saved, name) in of_runs:
            kept[name] = _saved(saved, name)
    if saved.get("field_fallback"):  # A column that is named anew has to be there.
        kept["field_fallback"] = all(params[name] == saved.get(name, "") for name in COLUMN_NAMES)
    return params.replace(schema.RUN, **{n: kept[n] for n in kept.keys() - params.assigned})


def with_checkpoint(params: Params, saved: Mapping[str, Any], names: Iterable[str]) -> Params:
    """Takes the checkpoint's value for each of the `names` that the user has not set."""
    params = _with_saved_tokens(params, saved)
    saved, architecture = extended(saved, params), schema.architecture()
    taken = {n: _saved(saved, n) for n in names if n in architecture or params.is_unset(n)}
    if (
        model := taken.get("model_name")
    ) != params.model_name and "model_name" not in params.assigned:
        taken |= {name: value for name, value in saved.items() if name.startswith(f"{model}.")}
    params = params.replace(CHECKPOINT, **{n: taken[n] for n in taken.keys() - params.assigned})
    if params.fit_to_data and (most := params["learned_positions"]):
        params = params.fill(CHECKPOINT, {name: min(params[name], most) for name in LENGTHS})
    return within_context(params)


def within_context(params: Params) -> Params:
    """Shortens the inputs until the model has positions for them, unless the user set a length."""
    if 0 < params.longest_input < params.max_input_len and "max_input_len" not in params.assigned:
        return params.replace(CHECKPOINT, max_input_len=params.longest_input)
    return params


def with_published(params: Params, saved: Mapping[str, Any], owner: str) -> Params:
    """Takes a published model's architecture and form of input, and refuses any other."""
    params = with_checkpoint(params, saved, (*schema.architecture(), *INPUT_FORM))
    saved = extended(saved, params)
    for name in schema.architecture():
        if (given := params[name]) != (theirs := _saved(saved, name)):
            is_shallower = name in DEPTHS and given < theirs
            more = " To start from some of its layers, set shrink=true." * is_shallower
            raise UserError(
                f"{owner} has {name}={overrides.spell(theirs)}, not {overrides.spell(given)}. "
                f"Remove {name} from the overrides or the config.{more}"
            )
    entry = MODELS.built_in().get(params.model_name)
    if entry and _FINE_TUNE in params.origins.values():
        suited = entry.function.fine_tuning(params)
        own = [name for name in suited if params.origins.get(name, _FINE_TUNE) == _FINE_TUNE]
        params = params.replace(CHECKPOINT, **{name: suited[name] for name in own})
    params.validate()
    params.for_evaluation().validate()
    return params


def with_objective(params: Params) -> Params:
    """Takes the rate and the dropout that suit the objective, where the user has set none."""
    objective = params.build(extensions.OBJECTIVES)
    if objective.rate_factor != 1 and params.origins.get("learning_rate") in (
        _FINE_TUNE,
        CHECKPOINT,
    ):
        rate = float(f"{params.learning_rate * objective.rate_factor:.3g}")
        params = params.replace("objective", learning_rate=rate)
    if not objective.suits_dropout and "dropout" not in params.assigned:
        params = params.replace("objective", dropout=0.0)
    return params


def extended(saved: Mapping[str, Any], params: Params) -> dict[str, Any]:
    """Returns a checkpoint's params with what a warm start may change: tokens, parts or depth."""
    old, new, names = _saved(saved, "model_name"), params.model_name, []
    if (entry := MODELS.built_in().get(new)) and entry.function.extends == old:
        names += [n for n in schema.architecture() if schema.reads(old, n) != schema.reads(new, n)]
        names += ["model_name"]
    names += params.assigned & set(DEPTHS) if params.shrink else ()
    had = Params(add_tokens=_saved(saved, "add_tokens")).added_tokens
    names += ["add_tokens"] * (params.added_tokens[: len(had)] == had)
    return {**saved, **{name: params[name] for name in names}}


def _with_saved_tokens(params: Params, saved: Mapping[str, Any]) -> Params:
    """Lists the saved tokens before any others, since their ids are taken."""
    spelled = _saved(saved, "add_tokens")
    if not (had := Params(add_tokens=spelled).added_tokens):
        return params
    new = [token.replace("\n", "\\n") for token in params.added_tokens if token not in had]
    origin = params.origins.get("add_tokens", CHECKPOINT)
    return params.replace(origin, add_tokens=" ".join([spelled, *new]))


def _saved(saved: Mapping[str, Any], name: str) -> Any:
    """A param that is newer than a run has its default there."""
    return saved.get(name, schema.declaration(name).default)


def on_device(params: Params, kind: str, has_bfloat16: bool) -> Params:
    """Returns params whose `precision` names the way that this device will multiply."""
    # A user's model may never have been tried in 16 bits.
    narrow = "bfloat16" if has_bfloat16 and not MODELS.is_a_users(params.model_name) else "float32"
    # TensorFloat-32 came to GPUs together with bfloat16.
    wide = "tensorfloat32" if kind == "GPU" and has_bfloat16 else "float32"
    meant = {"auto": narrow, "tensorfloat32": wide, "": narrow if kind == "TPU" else wide}
    return params.replace("device", precision=meant.get(params.precision, params.precision))
