"""Every param: its type, range, default and meaning."""

import dataclasses
import math
import numbers
import operator
import os
from collections.abc import Iterable
from typing import Any, Self

from pegasus.errors import UserError, suggest

Value = bool | int | float | str

_BOUNDS = {"at least": operator.ge, "at most": operator.le, "below": operator.lt}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_ACCEPTED: dict[type, tuple[type, ...]] = {
    bool: (bool,),
    int: (numbers.Integral,),
    float: (numbers.Real,),
    str: (str,),
}
# Two ways to say one thing, so setting either turns the other off.
ALTERNATIVES = {"train_steps": "num_epochs", "num_epochs": "train_steps"}


def param(
    default: Value,
    meaning: str,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    choices: tuple[str, ...] = (),
) -> Any:
    """Declares a param of the same type as `default`."""
    limits = {"at least": at_least, "at most": at_most, "below": below}
    bounds = {name: limit for name, limit in limits.items() if limit is not None}
    metadata = {"meaning": meaning, "bounds": bounds, "choices": choices}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(kw_only=True)
class Params:
    """A param set. Assignments are checked at once, and combinations by `validate`."""

    train_pattern: str = param("", "Training data, as KIND:REST.")
    dev_pattern: str = param("", "Validation data.")
    test_pattern: str = param("", "Test data.")
    max_input_len: int = param(512, "Inputs are cut to this many ids.", at_least=1)
    max_target_len: int = param(64, "Targets are cut to this many ids.", at_least=1)
    length_bucket_size: int = param(
        0, "Above 0, an input starts with its target's length in units of this.", at_least=0
    )
    add_task_id: bool = param(False, "Start each input with the id of its data set.")

    vocab_filename: str = param("", "SentencePiece model. Empty: the checkpoint's, or a new one.")
    vocab_size: int = param(8000, "Most pieces in a new vocabulary.", at_least=16, at_most=10**6)
    encoder_type: str = param(
        "sentencepiece_newline",
        "Whether line feeds are kept (as <n>) or read as spaces.",
        choices=("sentencepiece_newline", "sentencepiece"),
    )

    hidden_size: int = param(1024, "Width of the model.", at_least=2)
    filter_size: int = param(4096, "Width inside the feed-forward layers.", at_least=1)
    num_heads: int = param(16, "Attention heads.", at_least=1)
    num_encoder_layers: int = param(16, "Depth of the encoder.", at_least=1)
    num_decoder_layers: int = param(16, "Depth of the decoder.", at_least=1)

    train_steps: int = param(0, "Length of the run in steps. Turns num_epochs off.", at_least=0)
    num_epochs: float = param(
        0.0, "Length of the run in passes over the data. Turns train_steps off.", at_least=0
    )
    batch_size: int = param(8, "Examples for each shard in each step.", at_least=1)
    learning_rate: float = param(1e-4, "Peak step, relative to each weight's size.", at_least=0)
    warmup_ratio: float = param(
        0.0, "Share of the run that warms up, unless --train_warmup_steps.", at_least=0, at_most=1
    )
    optimizer_name: str = param("adafactor", "The optimizer.", choices=("adafactor",))
    dropout: float = param(0.1, "Dropout rate.", at_least=0, below=1)
    label_smoothing: float = param(0.1, "Mass spread over all ids.", at_least=0, below=1)
    weight_averaging_decay: float = param(
        0.0, "Above 0, a moving average of the weights is kept and evaluated.", at_least=0, below=1
    )
    seed: int = param(0, "Decides first weights, order, dropout, samples.", at_least=0, below=2**31)

    micro_batch_size: int = param(
        0, "Above 0, a device holds at most so many full-length examples at a time.", at_least=0
    )
    use_bfloat16: bool = param(False, "Train with matrix products in bfloat16.")
    use_float16: bool = param(False, "Train with them in float16, and scale the loss.")
    remat: bool = param(False, "Recompute each layer's activations for the gradient.")

    max_decode_len: int = param(64, "Most ids in a summary.", at_least=1)
    min_decode_len: int = param(0, "Fewest ids in a summary, before its EOS.", at_least=0)
    no_repeat_ngram_size: int = param(0, "Above 0, no run of so many ids repeats.", at_least=0)
    bucket_decode_len: int = param(
        0, "With length buckets, the length to ask for. 0: half of max_target_len.", at_least=0
    )
    beam_size: int = param(1, "Beams; 1 is greedy.", at_least=1)
    beam_start: int = param(5, "Offset in the beam's length penalty.", at_least=0)
    beam_alpha: float = param(0.8, "Exponent of the beam's length penalty.")
    beam_min: int = param(0, "Beams shorter than this are penalised.", at_least=0)
    beam_max: int = param(-1, "Above 0, beams longer than this are penalised.", at_least=-1)
    temperature: float = param(0.0, "Sampling temperature; 0 does not sample.", at_least=0)
    top_k: int = param(0, "Above 0, sample from this many ids.", at_least=0)
    top_p: float = param(0.0, "Above 0, sample from this much mass.", at_least=0, at_most=1)

    eval_max_predictions: int = param(1000, "Above 0, most examples to score.", at_least=-1)
    eval_every_ratio: float = param(
        0.0,
        "Share of the run between evaluations, unless --eval_every_steps.",
        at_least=0,
        at_most=1,
    )
    rouge_tokenizer: str = param(
        "auto",
        "How ROUGE finds words: ascii, unicode, or auto by each reference's script.",
        choices=("auto", "ascii", "unicode"),
    )

    def __setattr__(self, name: str, value: Any) -> None:
        value = _checked(self.field(name), value)
        if value and name in ALTERNATIVES:
            setattr(self, ALTERNATIVES[name], 0)
        super().__setattr__(name, value)

    @classmethod
    def field(cls, name: str, aliases: Iterable[str] = ()) -> dataclasses.Field[Any]:
        """`aliases` are other names that the caller takes, and that an error may offer."""
        fields = cls.__dataclass_fields__
        if name not in fields:
            raise UserError(f'There is no param "{name}". {suggest(name, [*fields, *aliases])}')
        return fields[name]

    @property
    def parser(self) -> Self:
        """What `infeed.get_input_fn` takes. Opaque to callers."""
        return self

    @property
    def examples_at_once(self) -> int:
        """Of full length, on one device. Users have sized `batch_size` to fit if nothing else."""
        return min(self.micro_batch_size or self.batch_size, self.batch_size)

    @property
    def compute_type(self) -> str:
        return "bfloat16" if self.use_bfloat16 else "float16" if self.use_float16 else "float32"

    def values(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def validate(self) -> None:
        """Checks the params against each other."""
        if self.hidden_size % 2 or self.hidden_size % self.num_heads:
            raise UserError(
                f"hidden_size={self.hidden_size} must be even and a multiple of "
                f"num_heads={self.num_heads}. Change one of them."
            )
        if self.use_bfloat16 and self.use_float16:
            raise UserError("use_bfloat16 and use_float16 cannot both be on. Turn one off.")
        if self.top_k and self.top_p:
            raise UserError("top_k and top_p cannot both be on. Set one of them to 0.")
        if self.min_decode_len > self.max_decode_len:
            raise UserError(
                f"min_decode_len={self.min_decode_len} is above "
                f"max_decode_len={self.max_decode_len}. Change one of them."
            )


def wrong_type(field: dataclasses.Field[Any], value: object) -> UserError:
    return UserError(f"{field.name} must be {_TYPE_NAMES[type(field.default)]}, not {value!r}.")


def _checked(field: dataclasses.Field[Any], value: Any) -> Value:
    kind: type = type(field.default)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, _ACCEPTED[kind]) or (isinstance(value, bool) and kind is not bool):
        raise wrong_type(field, value)
    checked: Value = kind(value)
    if isinstance(checked, float) and not math.isfinite(checked):
        raise wrong_type(field, checked)
    bounds, choices = field.metadata["bounds"], field.metadata["choices"]
    if not all(_BOUNDS[name](checked, limit) for name, limit in bounds.items()):
        wanted = " and ".join(f"{name} {limit}" for name, limit in bounds.items())
        raise UserError(f"{field.name} must be {wanted}, not {checked}.")
    if choices and checked not in choices:
        raise UserError(f"{field.name} must be {' or '.join(choices)}, not {checked!r}.")
    return checked
