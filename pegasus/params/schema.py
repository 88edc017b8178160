"""`Params`: the frozen values of a run, each of which knows where it came from."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from pegasus.errors import UserError, suggest
from pegasus.params import extensions, fields, groups, transformers_names
from pegasus.params.extensions import EVALUATION_PREFIX, MODELS
from pegasus.params.fields import Param

# Origins. A preset's goes on with its name. One that ends in ", by NAME" follows from that param.
DEFAULT, PRESET, RUN, CHECKPOINT, DATA = "default", "preset", "run", "checkpoint", "data"
CONFIG, OVERRIDES, FLAG, PROGRAM = OF_THE_USER = ("config", "overrides", "flag", "program")

# They change no weight's shape, but a model does badly on inputs unlike those it was trained on.
INPUT_FORM = ("encoder_type", "input_prefix", "chat_template", "length_bucket_size", "add_task_id")
# The prompt of a decoder-only model that has no template of its own.
PLAIN_TEMPLATE = "{{ messages[0]['content'] + '\\n\\nSummary:\\n' }}"
LENGTHS = ("max_input_len", "max_target_len", "max_decode_len")
DEPTHS = ("num_encoder_layers", "num_decoder_layers")
_SAMPLES_TO_RERANK = 4
PRETRAINING = fields.declared(groups.Pretraining, "shared")
_COMMON = {n: p for group in groups.USES.items() for n, p in fields.declared(*group).items()}
_FOR_EVALUATION = [
    dataclasses.replace(
        p, name=EVALUATION_PREFIX + name, meaning="In evaluation.", use="evaluation"
    )
    for name, p in _COMMON.items()
    if p.use == "eval_may_override"
]
_DECLARED = _COMMON | PRETRAINING | {param.name: param for param in _FOR_EVALUATION}


def declarations() -> dict[str, Param]:
    return _DECLARED | extensions.own_params()


def declaration(name: str, spellings: Iterable[str] = ()) -> Param:
    """An error may also suggest one of the `spellings`."""
    if name in (known := declarations()):
        return known[name]
    plain = name.removeprefix(EVALUATION_PREFIX)
    if plain in known:
        raise UserError(f"{name} cannot differ from training's. Set {plain}.")
    advice = transformers_names.advice(plain) or suggest(name, [*known, *spellings])
    module = " For a module's own, pass --import_modules." * ("." in plain)
    raise UserError(f'There is no param "{name}". {advice}{module}')


def architecture() -> list[str]:
    """Names the params that a set of weights was made for."""
    return [name for name, param in declarations().items() if param.use == "architecture"]


def reads(model_name: str, name: str) -> bool:
    """Tells whether a param is for every model, or for this built-in one."""
    entry = MODELS.built_in().get(model_name)
    return name in _COMMON or bool(entry and name in entry.params)


def dtype_of(precision: str) -> str:
    """TensorFloat-32 is a way to multiply tensors of float32."""
    return "float32" if precision in ("", "tensorfloat32") else precision


class Params(
    groups.Architecture,
    groups.Data,
    groups.Batches,
    groups.Training,
    groups.Evaluation,
    groups.Pretraining,
):
    """`resolver.py` makes these. A component's own params are items too, as in `params[NAME]`."""

    origins: Mapping[str, str]  # Of the values that are not defaults.

    def __init__(self, pretrains: bool = False, **values: Any) -> None:
        own = {n: p for n, p in extensions.own_params().items() if "." not in n}
        known = _COMMON | own | (PRETRAINING if pretrains else {})
        vars(self).update({name: param.default for name, param in known.items()}, origins={})
        vars(self).update(vars(self.replace(PRESET, **values)))

    def __setattr__(self, name: str, value: Any) -> None:
        raise UserError(f"These params are frozen. Set {name} before they are used.")

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Params) and self.values() == other.values()

    def __repr__(self) -> str:
        return f"Params({', '.join(f'{name}={self[name]!r}' for name in self.origins)})"

    def replace(self, origin: str = "", /, **changes: Any) -> "Params":
        """Returns a frozen copy. Without an `origin`, each value keeps the one that it had."""
        values, origins, known = dict(vars(self)), dict(self.origins), declarations()
        is_saved = not origin.startswith((*OF_THE_USER, PRESET))
        for name, value in changes.items():
            if name in PRETRAINING and name not in values and not is_saved:
                raise UserError(
                    f"{name} is for pre-training. Choose a preset such as pegasus_small."
                )
            # A run can be used without the module of its schedule or its data.
            if name in known or "." not in name or not is_saved:
                value = declaration(name).checked(value, is_saved)
            if origin.startswith(OF_THE_USER) or (origin and value != values.get(name)):
                origins[name] = origin
            values[name] = value
        return _frozen(values, origins)

    def without(self, names: Iterable[str]) -> "Params":
        """Removes params that need not be there, such as eval.NAME."""
        gone = set(names)
        return _frozen(
            *({k: v for k, v in d.items() if k not in gone} for d in (vars(self), self.origins))
        )

    def fill(self, origin: str, values: Mapping[str, Any]) -> "Params":
        """Takes the values of those params that are still unset."""
        return self.replace(origin, **{n: v for n, v in values.items() if self.is_unset(n)})

    def is_unset(self, name: str) -> bool:
        return name not in self.origins

    @property
    def assigned(self) -> set[str]:
        """The params that the user has set, rather than a preset or a checkpoint."""
        return {name for name, origin in self.origins.items() if origin.startswith(OF_THE_USER)}

    def values(self) -> dict[str, Any]:
        """Returns every value, with the defaults of the chosen model, schedule and data sets."""
        values = {name: value for name, value in vars(self).items() if name != "origins"}
        patterns = self.train_pattern, self.dev_pattern, self.test_pattern
        entries = [extensions.DATASETS.all().get(p.partition(":")[0]) for p in patterns]
        entries += [registry.all().get(self.choice(registry)) for registry in extensions.CHOSEN]
        for entry in filter(None, entries):
            values |= {n: param.default for n, param in entry.params.items() if n not in values}
        return values

    def for_evaluation(self) -> "Params":
        """Returns a copy in which each eval.NAME has taken the place of NAME."""
        own = [name for name in vars(self) if name.startswith(EVALUATION_PREFIX)]
        params = self.without(own)
        for name in own:
            plain = name.removeprefix(EVALUATION_PREFIX)
            params = params.replace(self.origins.get(name, ""), **{plain: self[name]})
        return params

    def choice(self, registry: extensions.Registry) -> str:
        """Names the entry of a registry that these params choose."""
        has_candidates = self.rank_by or self.candidate_fields
        usual = "dpo" if self.rejected_field else "brio" if has_candidates else "likelihood"
        usual = "distillation" if self.teacher else usual
        return self[registry.chosen_by] or usual * (registry is extensions.OBJECTIVES)

    def build(self, registry: extensions.Registry) -> Any:
        """Returns the chosen optimizer or objective, which gets its own params alone."""
        return registry.find(self.choice(registry)).given(self.values())()

    @property
    def parser(self) -> "Params":
        """What `infeed.get_input_fn` takes. Opaque to callers."""
        return self.replace()

    @property
    def pretrains(self) -> bool:
        return "parser_strategy" in vars(self)

    def reads(self, name: str) -> bool:
        return reads(self.model_name, name)

    @property
    def is_decoder_only(self) -> bool:
        return not self.num_encoder_layers

    @property
    def prompt_template(self) -> str:
        """Is empty for a model whose input is a text and an EOS."""
        return self.chat_template or PLAIN_TEMPLATE * self.is_decoder_only

    @property
    def longest_input(self) -> int:
        """The ids that the model's context has room for, or 0 if it has no end."""
        beside = max(self.max_target_len, self.max_decode_len) * self.is_decoder_only
        return self["max_positions"] and max(int(self["max_positions"]) - beside, 1)

    @property
    def examples_at_once(self) -> int:
        """How many full-length examples one device holds at a time."""
        return min(self.micro_batch_size or self.batch_size, self.batch_size)

    @property
    def added_tokens(self) -> list[str]:
        tokens = filter(None, self.add_tokens.split(" "))
        return list(dict.fromkeys("\n" if token == "\\n" else token for token in tokens))

    @property
    def reference_names(self) -> tuple[str, ...]:
        return _names(self.reference_fields)

    @property
    def candidate_names(self) -> tuple[str, ...]:
        return _names(self.candidate_fields)

    @property
    def ranks(self) -> bool:
        """Tells whether the objective ranks several targets of each input."""
        entry = extensions.OBJECTIVES.all().get(self.choice(extensions.OBJECTIVES))
        return bool(entry and entry.function.ranks)

    @property
    def writes_candidates(self) -> bool:
        return bool(self.rank_by) and not (self.rejected_field or self.candidate_fields)

    @property
    def most_targets(self) -> int:
        """How many an example has in training. The reference is one of them."""
        return 1 + self.ranks * (1 if self.rejected_field else self.num_candidates)

    @property
    def target_width(self) -> int:
        """The slots that the longest example's targets take in a row, in training."""
        return self.most_targets * self.max_target_len

    @property
    def global_slots(self) -> int:
        """The slots before each input's ids, in which the encoder keeps its global tokens."""
        return int(self["global_tokens"]) * self.reads("global_tokens")

    @property
    def input_width(self) -> int:
        """The slots that the longest input takes in a row."""
        return self.global_slots + self.max_input_len

    @property
    def asked_length(self) -> int:
        """The length that a model with length buckets is asked for. It never uses the reference."""
        return self.bucket_decode_len or self.max_target_len // 2

    @property
    def reranked(self) -> int:
        """How many candidates each summary is chosen from, or 0 without rerank."""
        usual = self.beam_size if self.beam_size > 1 else _SAMPLES_TO_RERANK
        return (self.rerank_candidates or usual) * bool(self.rerank)

    @property
    def held_out_share(self) -> float:
        is_named = f"heldout:{self.train_pattern}" in (self.dev_pattern, self.test_pattern)
        return self.dev_share if is_named or not self.dev_pattern else 0.0

    @property
    def attention_dropout_rate(self) -> float:
        return self.dropout if self.attention_dropout < 0 else self.attention_dropout

    @property
    def matmul_precision(self) -> str:
        """It can be "auto" until `resolver.on_device` has chosen."""
        return self.precision or "float32"

    @property
    def compute_type(self) -> str:
        """The dtype of the activations."""
        return dtype_of(self.precision)

    def validate(self) -> None:
        """Checks the params against each other."""
        for registry in extensions.CHOSEN:
            self._refuse_idle(registry)
        for entry in (each for r in extensions.CHOSEN for each in r.built_in().values()):
            getattr(entry.function, "check", id)(self)
        needs = {"task_id": "add_task_id", "bucket_decode_len": "length_bucket_size"}
        needs["rerank_candidates"] = "rerank"
        needs |= dict.fromkeys(self.assigned & {"lora_alpha", "lora_targets"}, "lora_rank")
        for name, needed in needs.items():
            if self[name] != declaration(name).default and not self[needed]:
                raise UserError(f"{name} would do nothing. Set {needed}, or remove it.")
        self._validate_data()
        self._validate_prompt()
        if -1 < self.attention_dropout < 0:
            raise UserError("attention_dropout must be a rate, or -1 to follow dropout.")
        if self.long_inputs == "chunk" and 2 * self.max_decode_len > self.max_input_len:
            raise UserError(
                "long_inputs=chunk needs two summaries to fit into an input. Set max_decode_len to "
                f"{self.max_input_len // 2} or less, or raise max_input_len."
            )
        is_sampled = self.beam_size == 1 and self.temperature
        if self.rerank and not 1 < self.reranked <= (math.inf if is_sampled else self.beam_size):
            raise UserError(
                f"rerank needs several candidates. Set beam_size={max(self.reranked, 2)} or more, "
                "or sample with beam_size=1 and a temperature above 0."
            )
        if self.min_decode_len > self.max_decode_len:
            raise UserError(
                f"min_decode_len={self.min_decode_len} is above "
                f"max_decode_len={self.max_decode_len}. Change one of them."
            )

    def _refuse_idle(self, registry: extensions.Registry) -> None:
        """Refuses the params of an entry that is not the chosen one."""
        entries, chosen = registry.all(), self.choice(registry)
        own = entries[chosen].params if chosen in entries else {}
        for other, entry in entries.items():
            for name in sorted(entry.params.keys() & self.origins.keys() - own.keys()):
                param = entry.params[name]
                # A user's model may read any built-in one's params. A preset may bring those of
                # one optimizer, and still be used with another.
                is_meant = name in self.assigned
                if param.use == "architecture":
                    is_meant = chosen in registry.built_in()
                if is_meant and self[name] != param.default:
                    raise UserError(
                        f"{name} would do nothing. Set {registry.chosen_by}={other}, or remove it."
                    )

    def _validate_prompt(self) -> None:
        if not all(id_.isdecimal() for id_ in self.other_eos_ids.split()):
            raise UserError("other_eos_ids must be whole numbers, with spaces between them.")
        if 0 < self.longest_input < self.max_input_len:
            raise UserError(
                f"The model's context of {self['max_positions']:,} ids has room for an input of "
                f"{self.longest_input:,}. Lower max_input_len"
                + ", max_target_len or max_decode_len" * self.is_decoder_only
                + "."
            )
        if self.prompt_template and (self.pretrains or self.add_task_id or self.length_bucket_size):
            raise UserError(
                "A model with a prompt has no ids for gaps, tasks or lengths. Use a preset such as "
                "fine_tune, without add_task_id and length_bucket_size."
            )

    def _validate_data(self) -> None:
        for token in self.added_tokens:
            if token != "\n" and not token.isprintable():
                raise UserError(
                    f"add_tokens holds {token!r:.40}. Put spaces between the tokens, and write "
                    "\\n for the line feed."
                )
        try:
            b"text".decode(self.text_encoding or "ascii", "replace")
        except (LookupError, ValueError):
            raise UserError(
                f"text_encoding={self.text_encoding} is not known. Use a name such as cp1251, "
                "shift_jis or mac_roman."
            ) from None
        if self.input_template and self.input_field:
            raise UserError("input_field and input_template both name the input. Keep one.")
        if "dev_group_field" in self.assigned and self.dev_group_field and not self.held_out_share:
            raise UserError(
                "dev_group_field would do nothing, since nothing is held out. Remove it, or train "
                "without a dev_pattern and with dev_share above 0."
            )
        if self.pretrain_target_filter_min >= self.max_target_len:
            raise UserError(
                f"pretrain_target_filter_min={self.pretrain_target_filter_min} would leave no "
                f"example. Set it below max_target_len={self.max_target_len}."
            )
        for prefix in ("parser_mask_word_by_", "parser_mask_sentence_by_"):
            total = sum(getattr(self, name) for name in PRETRAINING if name.startswith(prefix))
            if not math.isclose(total, 1, abs_tol=1e-6):
                raise UserError(f"The {prefix}* params add up to {total:g}. Make them add up to 1.")


def _names(listed: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))


def _frozen(values: Mapping[str, Any], origins: Mapping[str, Any]) -> Params:
    params = object.__new__(Params)
    vars(params).update(values, origins=origins)
    return params
