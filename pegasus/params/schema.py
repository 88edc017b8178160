"""Every param: its type, range, default and meaning."""

import copy
import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

from pegasus.errors import UserError, suggest
from pegasus.params import extensions, fields, transformers_names
from pegasus.params.extensions import EVALUATION_PREFIX
from pegasus.params.fields import param

# Two ways to say one thing, so setting either turns the other off.
ALTERNATIVES = {"train_steps": "num_epochs", "num_epochs": "train_steps"}
# `precision` takes the place of these, and they take the place of it.
OLD_PRECISIONS = ("use_bfloat16", "use_float16")
MOST_TASKS = 55  # Their ids are 50 to 104.
BUILT_IN_MODELS = frozenset({"transformer", "t5", "bart", "pegasus_x"})
# A model, and another whose checkpoints can warm-start it.
EXTENDS = {"pegasus_x": "transformer"}
# They change no weight's shape, but a model does badly on inputs unlike those it was trained on.
INPUT_FORM = ("encoder_type", "input_prefix", "length_bucket_size", "add_task_id")
LENGTHS = ("max_input_len", "max_target_len", "max_decode_len")
DEPTHS = ("num_encoder_layers", "num_decoder_layers")
_ANY = 10**18  # The limit of a count that costs nothing, and that may stand for "no end".
_ASSIGNED = "_assigned"
_OPTIMIZERS_OWN = {
    "adamw": ("adam_beta1", "adam_beta2", "adam_epsilon"),
    "adafactor": ("adafactor_relative_rate",),
}
# Params that do nothing without another.
_NEEDS = {
    **dict.fromkeys(("lora_alpha", "lora_targets"), "lora_rank"),
    **dict.fromkeys(("teacher_weight", "teacher_temperature"), "teacher"),
}
_PUBLIC_SOURCE = re.compile(r"synthetic:|tfds(_transformed)?:[^-]+-")


@dataclasses.dataclass(kw_only=True, eq=False)
class Params:
    """The params of a run. An assignment is checked at once, and combinations by `validate`.

    Names with a dot are attributes too: eval.NAME, and the own params of what users register.
    """

    train_pattern: str = param("training", "", "The training data: a file, a glob or a pattern.")
    dev_pattern: str = param(
        "evaluation", "", "The validation data. If empty: dev_share of the training files."
    )
    test_pattern: str = param("evaluation", "", "Test data.")
    dev_share: float = param(
        "shared", 0.05, "The share to hold out if dev_pattern is empty.", at_least=0, below=1
    )
    dev_group_field: str = param(
        "shared", "", "Rows with the same value in this column are held out together."
    )
    input_field: str = param("shared", "", "The column of the inputs. If empty: a well-known name.")
    input_template: str = param(
        "shared", "", "Makes an input of several columns, as in {query} {turns.content}."
    )
    target_field: str = param("shared", "", "The column of the targets.")
    field_fallback: bool = param(
        "shared",
        False,
        "The dev set, or a set of the training mixture, is read by well-known columns if it has "
        "none of the named ones.",
        free=True,
    )
    target_lists: str = param(
        "shared",
        "auto",
        "A target that is a list holds sentences to join, or references: all are scored "
        "against, and the first is trained on. auto refuses a list of several texts.",
        choices=("auto", "sentences", "references"),
    )
    text_encoding: str = param(
        "shared", "", "The encoding of files without a byte-order mark. If empty: UTF-8."
    )
    max_bad_records: int = param(
        "shared", 0, "Malformed records that a pattern may skip.", at_least=0, free=True, limit=_ANY
    )
    fit_to_data: bool = param(
        "training",
        False,
        "A new run chooses its lengths, no_repeat_ngram_size and add_tokens from its data, and "
        "searches as transformers does if it starts from a hub model. A param that you set stays.",
        free=True,
    )
    max_input_len: int = param(
        "either", 512, "Inputs are cut to this many ids.", at_least=1, limit=2**20
    )
    max_target_len: int = param(
        "either", 64, "Targets are cut to this many ids.", at_least=1, limit=2**20
    )
    end_cut_targets: bool = param(
        "shared",
        False,
        "With a hub model, a target that is cut ends with an EOS, as in transformers.",
    )
    length_bucket_size: int = param(
        "shared",
        0,
        "Above 0, each input starts with an id for its target's length, in units of this many ids.",
        at_least=0,
    )
    add_task_id: bool = param("shared", False, "Start each input with the id of its data set.")
    input_prefix: str = param("shared", "", "Words to put before each input, such as summarize:.")

    vocab_filename: str = param(
        "shared",
        "",
        "A SentencePiece model or a tokenizer.json. If empty: the checkpoint's, or a new one.",
        free=True,
    )
    vocab_size: int = param(
        "shared", 8000, "Most pieces in a new vocabulary.", at_least=16, at_most=10**6
    )
    encoder_type: str = param(
        "shared",
        "sentencepiece_newline",
        "Whether line feeds are kept (as <n>) or read as spaces. The last choice reads them as "
        "spaces, and still writes <n> as a line feed.",
        choices=("sentencepiece_newline", "sentencepiece", "sentencepiece_newline_output"),
    )
    vocab_convention: str = param(
        "architecture",
        "pegasus",
        "Whose rules for ids, truncation and special tokens apply to a SentencePiece model.",
        choices=("pegasus", "transformers", "t5"),
    )
    vocab_rows: int = param(
        "architecture",
        0,
        "Rows of the embedding, before add_tokens. If 0: as many as the vocabulary has ids.",
        at_least=0,
        limit=10**7,
    )
    add_tokens: str = param(
        "architecture", "", "Tokens to add, with spaces between them. \\n is the line feed."
    )
    pad_id: int = param("architecture", 0, "The id of padding.", at_least=0)
    eos_id: int = param("architecture", 1, "The id that ends a text.", at_least=0)
    start_id: int = param("architecture", 0, "The id that the decoder starts from.", at_least=0)
    forced_first_id: int = param(
        "architecture", -1, "The id that every summary begins with. If -1: any.", at_least=-1
    )

    model_name: str = param(
        "architecture", "transformer", "transformer, t5, bart, pegasus_x or your own."
    )
    hidden_size: int = param("architecture", 1024, "Width of the model.", at_least=2, limit=2**16)
    filter_size: int = param(
        "architecture", 4096, "Width inside the feed-forward layers.", at_least=1, limit=2**18
    )
    num_heads: int = param("architecture", 16, "Attention heads.", at_least=1, limit=1024)
    num_encoder_layers: int = param(
        "architecture", 16, "Depth of the encoder.", at_least=1, limit=1024
    )
    num_decoder_layers: int = param(
        "architecture", 16, "Depth of the decoder.", at_least=1, limit=1024
    )
    activation: str = param(
        "architecture",
        "relu",
        "The activation of the feed-forward layers.",
        choices=("relu", "gelu", "gelu_tanh", "silu"),
    )
    layer_norm_epsilon: float = param(
        "architecture", 1e-12, "Added to the variance in each norm.", above=0
    )

    scale_embeddings: bool = param(
        "architecture",
        True,
        "Multiply embeddings by the root of the width.",
        of=("transformer", "bart", "pegasus_x"),
    )
    sinusoid_form: str = param(
        "architecture",
        "pegasus",
        "Whose frequencies the sinusoidal positions have.",
        choices=("pegasus", "transformers"),
        of=("transformer", "bart"),
    )
    learned_positions: int = param(
        "architecture",
        0,
        "Above 0, this many position embeddings are learned, which limits all lengths.",
        at_least=0,
        of=("transformer", "bart"),
        limit=2**20,
    )
    decoder_start: str = param(
        "architecture",
        "zeros",
        "What the decoder starts from: zeros, or the embedding of start_id, which is usually pad.",
        choices=("zeros", "pad"),
        of=("transformer", "bart"),
    )
    extra_biases: bool = param(
        "architecture", False, "Attention and the logits have biases.", of=("transformer", "bart")
    )

    head_size: int = param(
        "architecture",
        0,
        "Width of a head. If 0: hidden_size / num_heads.",
        at_least=0,
        of=("t5",),
        limit=2**16,
    )
    gated_ffn: bool = param("architecture", False, "Feed-forward layers have a gate.", of=("t5",))
    tie_embeddings: bool = param(
        "architecture", True, "The embedding is also the output projection.", of=("t5",)
    )
    relative_buckets: int = param(
        "architecture",
        32,
        "Buckets of the relative position bias.",
        at_least=4,
        of=("t5",),
        limit=2**16,
    )
    relative_max_distance: int = param(
        "architecture",
        128,
        "Longer distances share the last bucket.",
        at_least=1,
        at_most=10**6,
        of=("t5",),
    )

    block_size: int = param(
        "architecture", 512, "Ids in a block of local attention.", at_least=1, of=("pegasus_x",)
    )
    stagger_blocks: bool = param(
        "architecture", True, "Every second layer shifts its blocks by half.", of=("pegasus_x",)
    )
    global_tokens: int = param(
        "architecture",
        128,
        "Tokens that attend to a whole input, and that all of it attends to.",
        at_least=1,
        of=("pegasus_x",),
        limit=2**16,
    )

    train_steps: int = param(
        "training",
        0,
        "Length of the run in steps. Turns num_epochs off.",
        at_least=0,
        free=True,
        limit=_ANY,
    )
    num_epochs: float = param(
        "training",
        0.0,
        "Length of the run in passes over the data. Turns train_steps off.",
        at_least=0,
        free=True,
        limit=10**9,
    )
    batch_size: int = param(
        "either", 8, "Examples for each shard in each step.", at_least=1, limit=2**16
    )
    learning_rate: float = param(
        "training", 1e-4, "Peak rate; see adafactor_relative_rate.", at_least=0
    )
    learning_rate_schedule: str = param(
        "training", "rsqrt", "After the warm-up: rsqrt, constant, linear, cosine or your own."
    )
    warmup_ratio: float = param(
        "training",
        0.0,
        "Share of the run that warms up, unless --train_warmup_steps.",
        at_least=0,
        at_most=1,
    )
    optimizer_name: str = param(
        "training", "adafactor", "The optimizer.", choices=("adafactor", "adamw")
    )
    adafactor_relative_rate: bool = param(
        "training", True, "Adafactor's steps are in proportion to each weight's size, but LoRA's."
    )
    adam_beta1: float = param(
        "training", 0.9, "AdamW's decay of the gradient's mean.", at_least=0, below=1
    )
    adam_beta2: float = param(
        "training", 0.999, "AdamW's decay of the squared gradient's mean.", at_least=0, below=1
    )
    adam_epsilon: float = param("training", 1e-8, "Added to AdamW's denominator.", above=0)
    weight_decay: float = param(
        "training", 0.0, "Each step shrinks matrices by this times the rate.", at_least=0
    )
    max_gradient_norm: float = param(
        "training",
        0.0,
        "Above 0, the gradient is clipped to this global norm.",
        at_least=0,
        limit=_ANY,
    )
    dropout: float = param("training", 0.1, "Dropout rate.", at_least=0, below=1)
    attention_dropout: float = param(
        "training", -1.0, "Dropout rate of attention weights. If -1: dropout.", at_least=-1, below=1
    )
    label_smoothing: float = param(
        "either", 0.1, "Label smoothing of the loss.", at_least=0, below=1
    )
    weight_averaging_decay: float = param(
        "training",
        0.0,
        "Above 0, a moving average of the weights is kept and evaluated.",
        at_least=0,
        below=1,
    )
    seed: int = param(
        "either",
        0,
        "Decides the first weights, the order of the data, dropout and sampling.",
        at_least=0,
        below=2**31,
    )

    freeze: str = param(
        "training",
        "",
        "Weights that stay fixed, with spaces between: embeddings, encoder, or patterns of names.",
    )
    lora_rank: int = param(
        "training", 0, "Above 0, only LoRA matrices of this rank train.", at_least=0, limit=2**12
    )
    lora_alpha: float = param(
        "training", 32.0, "LoRA's product is multiplied by this over lora_rank.", above=0
    )
    lora_targets: str = param(
        "training", "", "The dense layers that get LoRA, as in q_proj v_proj. If empty: all."
    )
    shrink: bool = param(
        "training",
        False,
        "Start from evenly spaced layers of a deeper --train_init_checkpoint.",
        free=True,
    )
    teacher: str = param("training", "", "A run, a checkpoint or hf:NAME to distil from.")
    teacher_weight: float = param(
        "training", 1.0, "Weight in the loss of the divergence from the teacher.", above=0
    )
    teacher_temperature: float = param(
        "training", 2.0, "Divides both models' logits in that divergence.", above=0
    )

    micro_batch_size: int = param(
        "either",
        0,
        "Above 0, a device holds at most this many full-length examples at a time.",
        at_least=0,
        free=True,
        limit=2**16,
    )
    precision: str = param(
        "either",
        "",
        "The type of the matrix products. auto is bfloat16 where the device has instructions for "
        "it. Empty is what the original had: bfloat16 on a TPU, tensorfloat32 on a GPU that has "
        "it, and otherwise float32.",
        choices=("auto", "float32", "tensorfloat32", "bfloat16", "float16"),
        free=True,
    )
    use_bfloat16: bool = param(
        "training", False, "Train in bfloat16, and decode as with no precision.", free=True
    )
    use_float16: bool = param(
        "training", False, "Train in float16, and decode as with no precision.", free=True
    )
    remat: bool = param(
        "training", False, "Recompute each layer's activations for the gradient.", free=True
    )
    attention: str = param(
        "either",
        "auto",
        "auto uses a fused kernel where the device has one that serves, except in float32.",
        choices=("auto", "fused", "plain"),
        free=True,
    )

    task_id: int = param(
        "evaluation",
        0,
        "With add_task_id, the number of the data set whose task to perform.",
        at_least=0,
        below=MOST_TASKS,
    )
    long_inputs: str = param(
        "evaluation",
        "truncate",
        "An input beyond max_input_len is cut, or is summarized in parts.",
        choices=("truncate", "chunk"),
    )
    max_decode_len: int = param("evaluation", 64, "Most ids in a summary.", at_least=1, limit=2**20)
    min_decode_len: int = param(
        "evaluation", 0, "Fewest ids in a summary, before its EOS.", at_least=0, limit=2**16
    )
    no_repeat_ngram_size: int = param(
        "evaluation", 0, "Above 0, no run of this many ids repeats.", at_least=0, limit=1024
    )
    repetition_penalty: float = param(
        "evaluation", 1.0, "Above 1, the ids that a summary has already are less likely.", above=0
    )
    force_eos: bool = param(
        "evaluation", False, "The last id that max_decode_len allows is always the EOS."
    )
    search_rules: str = param(
        "evaluation",
        "pegasus",
        "Whose rules apply to ending a beam, to repeats and to sampling.",
        choices=("pegasus", "transformers"),
    )
    bucket_decode_len: int = param(
        "evaluation",
        0,
        "With length_bucket_size, the length to ask for. If 0: half of max_target_len.",
        at_least=0,
    )
    beam_size: int = param("evaluation", 1, "Beams; 1 is greedy.", at_least=1, limit=256)
    beam_start: int = param("evaluation", 5, "Offset in the beam's length penalty.", at_least=0)
    beam_alpha: float = param(
        "evaluation", 0.8, "Exponent of the beam's length penalty.", limit=100
    )
    beam_min: int = param("evaluation", 0, "Beams shorter than this are penalised.", at_least=0)
    beam_max: int = param(
        "evaluation", -1, "Above 0, beams longer than this are penalised.", at_least=-1
    )
    unfinished_beams_compete: bool = param(
        "evaluation", False, "A beam that max_decode_len cuts off may beat those that ended."
    )
    beam_early_stopping: str = param(
        "evaluation",
        "never",
        "When beam_size beams have ended, the search stops: never before the best is certain, "
        "always, or if no live beam beats them as it stands.",
        choices=("never", "always", "heuristic"),
    )
    temperature: float = param(
        "evaluation", 0.0, "Sampling temperature; 0 does not sample.", at_least=0
    )
    top_k: int = param("evaluation", 0, "Above 0, sample from this many ids.", at_least=0)
    top_p: float = param(
        "evaluation", 0.0, "Above 0, sample from this much mass.", at_least=0, at_most=1
    )

    eval_max_predictions: int = param(
        "evaluation",
        0,
        "Above 0, score a sample of this size. If 0: every example, but 1,000 during training. "
        "If -1: every example.",
        at_least=-1,
        limit=_ANY,
    )
    eval_every_ratio: float = param(
        "evaluation",
        0.0,
        "Share of the run between evaluations, unless --eval_every_steps.",
        at_least=0,
        at_most=1,
    )
    reference_fields: str = param(
        "evaluation", "", "Columns of references to score against, with commas between them."
    )
    multi_reference: str = param(
        "evaluation",
        "mean",
        "With several references, an example's score is the mean or the best over them.",
        choices=("mean", "max"),
    )
    faithfulness_model: str = param(
        "evaluation",
        "hf:google/flan-t5-base",
        "The model that --faithfulness asks whether an input supports a sentence.",
    )
    rouge_tokenizer: str = param(
        "evaluation",
        "auto",
        "How ROUGE finds words. auto chooses for each set, by its references. So does pegasus, "
        "but it scores a mostly English set as the original does.",
        choices=("auto", "pegasus", "ascii", "mixed", "unicode"),
    )
    rouge_sentence_end: str = param(
        "evaluation",
        "line_feed",
        "Where ROUGE-Lsum ends a sentence. Only the original's presets keep line_feed.",
        choices=("line_feed", "punctuation"),
    )

    def __post_init__(self) -> None:
        self.forget_assignments()

    def forget_assignments(self, but: Iterable[str] = ()) -> None:
        """Makes the present values count as the preset's, rather than as a user's overrides."""
        vars(self)[_ASSIGNED] = frozenset(but)

    @property
    def assigned(self) -> frozenset[str]:
        return frozenset(vars(self).get(_ASSIGNED, ()))

    def is_unset(self, name: str) -> bool:
        """Tells whether neither the user nor the preset has given a param a value."""
        return name not in self.assigned and getattr(self, name) == self.field(name).default

    def with_unset(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy in which the params that were unset have these values."""
        params = copy.copy(self)
        vars(params).update({name: v for name, v in values.items() if self.is_unset(name)})
        return params

    def __setattr__(self, name: str, value: Any) -> None:
        value = fields.checked(self.field(name), value)
        if value and name in ALTERNATIVES:
            setattr(self, ALTERNATIVES[name], 0)
        if name == "train_pattern":
            self._leave_public_data(value)
        if name == "precision" and value:
            vars(self).update(dict.fromkeys(OLD_PRECISIONS, False))
        # Even use_bfloat16=false overrules a preset's precision, but not one that was assigned.
        if name in OLD_PRECISIONS and (value or "precision" not in self.assigned):
            vars(self)["precision"] = ""
        super().__setattr__(name, value)
        vars(self)[_ASSIGNED] = self.assigned | {name}

    def _leave_public_data(self, train_pattern: str) -> None:
        """Drops a public corpus's dev and test patterns when training moves to other data."""
        source = _PUBLIC_SOURCE.match(self.train_pattern)
        if source and source[0].removesuffix("-") not in train_pattern:
            for name in ("dev_pattern", "test_pattern"):
                if getattr(self, name).startswith(source[0]):
                    setattr(self, name, "")

    @classmethod
    def field(cls, name: str, aliases: Iterable[str] = ()) -> dataclasses.Field[Any]:
        """Returns a param's declaration. An error may also suggest one of the `aliases`."""
        known = cls.__dataclass_fields__ if name in cls.__dataclass_fields__ else cls._fields()
        if name in known:
            return known[name]
        if name.startswith(EVALUATION_PREFIX) and name.partition(".")[2] in known:
            raise UserError(f"{name} cannot differ from training's. Set {name.partition('.')[2]}.")
        if advice := transformers_names.advice(name.removeprefix(EVALUATION_PREFIX)):
            raise UserError(f'There is no param "{name}". {advice}')
        module = " For a module's own, pass --import_modules." * ("." in name)
        raise UserError(f'There is no param "{name}". {suggest(name, [*known, *aliases])}{module}')

    @classmethod
    def has(cls, name: str) -> bool:
        return name in cls._fields()

    @classmethod
    def _fields(cls) -> dict[str, dataclasses.Field[Any]]:
        declared = cls.__dataclass_fields__
        for_evaluation = {"use": "evaluation", "free": True, "meaning": "In evaluation alone."}
        derived = [
            fields.derived(
                EVALUATION_PREFIX + name, field.default, **field.metadata | for_evaluation
            )
            for name, field in declared.items()
            if field.metadata["use"] == "either"
        ]
        derived += [
            fields.derived(
                name,
                default,
                use="training",
                meaning=f"Of {name.partition('.')[0]}.",
                free=name in extensions.CALLBACKS.own_params(),
            )
            for name, default in extensions.own_params().items()
        ]
        return declared | {field.name: field for field in derived}

    @property
    def parser(self) -> Self:
        """What `infeed.get_input_fn` takes. Opaque to callers."""
        return self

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
        return tuple(dict.fromkeys(filter(None, map(str.strip, self.reference_fields.split(",")))))

    @property
    def global_slots(self) -> int:
        """The slots before each input's ids, in which the encoder keeps its global tokens."""
        return self.global_tokens if reads(self.model_name, "global_tokens") else 0

    @property
    def input_width(self) -> int:
        """The slots that the longest input takes in a row."""
        return self.global_slots + self.max_input_len

    @property
    def asked_length(self) -> int:
        """The length that a model with length buckets is asked for. It never uses the reference."""
        return self.bucket_decode_len or self.max_target_len // 2

    @property
    def held_out_share(self) -> float:
        is_named = f"heldout:{self.train_pattern}" in (self.dev_pattern, self.test_pattern)
        return self.dev_share if is_named or not self.dev_pattern else 0.0

    @property
    def attention_dropout_rate(self) -> float:
        return self.dropout if self.attention_dropout < 0 else self.attention_dropout

    @property
    def training_precision(self) -> str:
        """It is "auto" until `on_device` has chosen."""
        old = "bfloat16" if self.use_bfloat16 else "float16" if self.use_float16 else ""
        return old or self.decoding_precision

    @property
    def decoding_precision(self) -> str:
        return self.precision or "float32"

    @property
    def compute_type(self) -> str:
        """The dtype of training's activations."""
        return dtype_of(self.training_precision)

    @property
    def decoding_type(self) -> str:
        return dtype_of(self.decoding_precision)

    def on_device(self, kind: str, has_bfloat16: bool) -> Self:
        """Returns a copy whose `precision` names the way that this device will multiply."""
        # A user's model may never have been tried in 16 bits.
        is_narrow = has_bfloat16 and not extensions.MODELS.is_a_users(self.model_name)
        narrow = "bfloat16" if is_narrow else "float32"
        # TensorFloat-32 came to GPUs together with bfloat16.
        wide = "tensorfloat32" if kind == "GPU" and has_bfloat16 else "float32"
        meant = {"auto": narrow, "tensorfloat32": wide, "": narrow if kind == "TPU" else wide}
        params = copy.copy(self)
        vars(params)["precision"] = meant.get(self.precision, self.precision)
        return params

    def values(self) -> dict[str, Any]:
        """Returns every param, with those of the chosen model, schedule and data sets."""
        chosen = [
            (extensions.MODELS, self.model_name),
            (extensions.SCHEDULES, self.learning_rate_schedule),
            *(
                (extensions.DATASETS, pattern.partition(":")[0])
                for pattern in (self.train_pattern, self.dev_pattern, self.test_pattern)
            ),
        ]
        values = dataclasses.asdict(self)
        for registry, name in chosen:
            if entry := registry.all().get(name):
                values |= entry.defaults
        return values | {name: value for name, value in vars(self).items() if name != _ASSIGNED}

    def for_evaluation(self) -> Self:
        """Returns a copy in which each eval.NAME has taken the place of NAME."""
        params = copy.copy(self)
        for name in vars(self):
            if name.startswith(EVALUATION_PREFIX):
                setattr(params, name.removeprefix(EVALUATION_PREFIX), vars(params).pop(name))
        return params

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Params) and self.values() == other.values()

    def validate(self) -> None:
        """Checks the params against each other."""
        self._validate_architecture()
        choices = {"learning_rate_schedule": extensions.SCHEDULES, "model_name": extensions.MODELS}
        for choice, registry in choices.items():
            for name, entry in registry.all().items():
                idle = entry.defaults.keys() & vars(self).keys()
                if idle and name != getattr(self, choice):
                    raise UserError(f"{min(idle)} would do nothing. Set {choice}={name}.")
        for optimizer, names in _OPTIMIZERS_OWN.items():
            for name in names if self.optimizer_name != optimizer else ():
                # A preset may bring one, and still be used with the other optimizer.
                if name in self.assigned and getattr(self, name) != self.field(name).default:
                    raise UserError(
                        f"{name} would do nothing. Set optimizer_name={optimizer}, or remove it."
                    )
        for name, needed in _NEEDS.items():
            is_set = name in self.assigned and getattr(self, name) != self.field(name).default
            if is_set and not getattr(self, needed):
                raise UserError(f"{name} would do nothing. Set {needed}, or remove it.")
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
        if self.task_id and not self.add_task_id:
            raise UserError("task_id is for a model with add_task_id=true. Remove it.")
        if self.bucket_decode_len and not self.length_bucket_size:
            raise UserError("bucket_decode_len is for a model with length_bucket_size. Remove it.")
        if -1 < self.attention_dropout < 0:
            raise UserError("attention_dropout must be a rate, or -1 to follow dropout.")
        if self.use_bfloat16 and self.use_float16:
            raise UserError("use_bfloat16 and use_float16 cannot both be on. Turn one off.")
        if self.long_inputs == "chunk" and 2 * self.max_decode_len > self.max_input_len:
            raise UserError(
                "long_inputs=chunk needs two summaries to fit into an input. Set max_decode_len to "
                f"{self.max_input_len // 2} or less, or raise max_input_len."
            )
        if self.min_decode_len > self.max_decode_len:
            raise UserError(
                f"min_decode_len={self.min_decode_len} is above "
                f"max_decode_len={self.max_decode_len}. Change one of them."
            )

    def is_another_built_in_model(self, name: str) -> bool:
        return name != self.model_name and {name, self.model_name} <= BUILT_IN_MODELS

    def _validate_architecture(self) -> None:
        for name in ARCHITECTURE:
            field = self.field(name)
            is_idle = self.model_name in BUILT_IN_MODELS and not reads(self.model_name, name)
            if is_idle and getattr(self, name) != field.default:
                raise UserError(
                    f"{name} would do nothing. Set model_name={field.metadata['of'][0]}."
                )
        for token in self.added_tokens:
            if token != "\n" and not token.isprintable():
                raise UserError(
                    f"add_tokens holds {token!r:.40}. Put spaces between the tokens, and write "
                    "\\n for the line feed."
                )
        if not self.head_size and (self.hidden_size % 2 or self.hidden_size % self.num_heads):
            raise UserError(
                f"hidden_size={self.hidden_size} must be even and a multiple of "
                f"num_heads={self.num_heads}. Change one of them."
            )
        if self.relative_max_distance <= self.relative_buckets // 2:
            raise UserError(
                "relative_max_distance must be above half of relative_buckets. Raise it."
            )
        for name in LENGTHS:
            if 0 < self.learned_positions < getattr(self, name):
                raise UserError(
                    f"The model has learned {self.learned_positions} positions. Set {name} to "
                    "that or less."
                )


ARCHITECTURE = tuple(
    field.name for field in dataclasses.fields(Params) if field.metadata["use"] == "architecture"
)


def dtype_of(precision: str) -> str:
    """TensorFloat-32 is a way to multiply tensors of float32."""
    return "float32" if precision == "tensorfloat32" else precision


def reads(model_name: str, name: str) -> bool:
    """Tells whether a param is for every model, or for this one."""
    models = Params.field(name).metadata["of"]
    return not models or model_name in models


_STRATEGIES = (
    "dynamic_rouge",
    "rouge",
    "greedy_rouge",
    "continuous_rouge",
    "random",
    "lead",
    "hybrid",
    "none",
)


def _share(default: float, meaning: str) -> Any:
    return param("shared", default, meaning, at_least=0, at_most=1)


@dataclasses.dataclass(kw_only=True, eq=False)
class PretrainParams(Params):
    """Adds the params of gap-sentence pre-training."""

    max_total_words: int = param(
        "shared", 0, "Above 0, documents are cut to this many words.", at_least=0, limit=_ANY
    )
    pretrain_target_filter_min: int = param(
        "shared", 0, "Skip documents whose target has at most this many ids.", at_least=0
    )
    parser_strategy: str = param(
        "shared", "dynamic_rouge", "How gaps are chosen.", choices=_STRATEGIES
    )
    parser_sentence_end: str = param(
        "shared",
        "pegasus",
        "Whose rules say where a sentence ends: the original's or Unicode's.",
        choices=("pegasus", "unicode"),
    )
    parser_masked_sentence_ratio: float = _share(0.45, "Share of sentences that become gaps.")
    parser_masked_words_ratio: float = _share(0.0, "Share of words that are masked.")
    parser_mask_word_by_msk_token_prob: float = _share(
        0.8, "Chance that a chosen word becomes the mask."
    )
    parser_mask_word_by_random_token_prob: float = _share(0.1, "Chance that it becomes random ids.")
    parser_mask_word_by_intact_prob: float = _share(0.1, "Chance that it stays as it is.")
    parser_mask_sentence_by_msk_token_prob: float = _share(
        0.9, "Chance that a gap becomes the mask."
    )
    parser_mask_sentence_by_random_sentence_prob: float = _share(
        0.0, "Chance that it becomes another sentence."
    )
    parser_mask_sentence_by_intact_prob: float = _share(0.1, "Chance that it stays in the input.")
    parser_mask_sentence_by_remove_prob: float = _share(0.0, "Chance that it is deleted.")
    parser_rouge_ngrams_size: int = param(
        "shared", 1, "N-gram length for sentence scores.", at_least=1, limit=100
    )
    parser_rouge_metric_type: str = param(
        "shared", "F", "The sentence score.", choices=("F", "precision", "recall")
    )
    parser_rouge_compute_option: str = param(
        "shared",
        "standard",
        "How repeated N-grams count.",
        choices=("standard", "deduplicate", "log"),
    )
    parser_rouge_stopwords_filename: str = param(
        "shared",
        "english",
        "Words that sentence scores ignore: a file, english, or empty for none.",
    )
    parser_rouge_noise_ratio: float = param(
        "shared", 0.2, "Noise on dynamic_rouge's scores.", at_least=0
    )
    parser_dynamic_mask_min_ratio: float = _share(
        0.33, "dynamic_rouge scales the share of gaps by at least this."
    )

    def masking(self) -> dict[str, Any]:
        """Returns the values that decide a document's gaps."""
        inherited = Params.__dataclass_fields__.keys() - {"seed"}
        return {k: getattr(self, k) for k in self.__dataclass_fields__ if k not in inherited}

    def validate(self) -> None:
        super().validate()
        if self.pretrain_target_filter_min >= self.max_target_len:
            raise UserError(
                f"pretrain_target_filter_min={self.pretrain_target_filter_min} would leave no "
                f"example. Set it below max_target_len={self.max_target_len}."
            )
        for prefix in ("parser_mask_word_by_", "parser_mask_sentence_by_"):
            total = sum(value for name, value in self.values().items() if name.startswith(prefix))
            if not math.isclose(total, 1, abs_tol=1e-6):
                raise UserError(f"The {prefix}* params add up to {total:g}. Make them add up to 1.")
