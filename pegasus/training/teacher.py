"""Opens the model that `teacher` names, and checks that it can read the student's batches."""

import contextlib
import logging
import os
from collections.abc import Iterator

from pegasus import files
from pegasus.backend.device import Device
from pegasus.checkpoints import store
from pegasus.checkpoints.hub.model import HubModel
from pegasus.checkpoints.initial import InitialCheckpoint, layer_counts
from pegasus.checkpoints.run_directory import run_of
from pegasus.checkpoints.trained import TrainedModel, with_own_params
from pegasus.errors import UserError
from pegasus.models.architectures import for_device
from pegasus.models.interface import Model
from pegasus.params import overrides
from pegasus.params.schema import INPUT_FORM, PROGRAM, Params
from pegasus.training.callbacks import RunContext

_log = logging.getLogger(__name__)


def open_teacher(context: RunContext) -> TrainedModel:
    student, vocabulary, resume = context.params, context.get_vocabulary(), context.resume
    with _blamed(student):
        place, params = _find(student)
        if os.path.realpath(run_of(place).path) == os.path.realpath(context.run.path):
            raise UserError("A run cannot be its own teacher. Choose another --model_dir.")
        teacher = TrainedModel.open(place, params, lazily=True)
        ours, its = ((v.tokens(), v.special.forced_first) for v in (vocabulary, teacher.vocabulary))
        if ours != its:
            raise UserError(
                f"Its vocabulary of {len(its[0]):,} ids is not the student's of {len(ours[0]):,}. "
                "Start the student from it, with --train_init_checkpoint and shrink=true, or give "
                "it the teacher's vocab_filename and add_tokens. Pseudo-labels need neither."
            )
        weights = teacher.weights.values()
        is_another = resume and resume.differs(store.TEACHER_CHECKSUM, store.checksum(weights))
        if is_another and not context.options.overwrite_params:
            raise UserError(
                f"{teacher} has other weights than the run has learned from so far. Name that "
                "checkpoint, or keep this one, and pass --overwrite_params."
            )
    _log.info("Distilling from %s.", teacher)
    return teacher


def teacher_for_device(model: Model, own: Params, student: Params, device: Device) -> Model:
    """It runs in the student's step, so it has that step's precision and may be fused too."""
    attention = "plain" if student.attention == "plain" else "auto"
    params = own.replace(
        precision=student.matmul_precision, attention_dropout=0.0, attention=attention
    )
    return for_device(model, params, device, training=True)


def teacher_params(student: Params) -> Params:
    with _blamed(student):
        return _find(student)[1]


def _find(student: Params) -> tuple[files.Path | HubModel, Params]:
    place, params = with_own_params(student.teacher, "teacher")
    if not params:  # All but the depth must then be the student's.
        depths = layer_counts(InitialCheckpoint.open(str(place)).tensors.shapes)
        params = student.replace(**depths)
    # It is given the student's batches, and decodes nothing.
    names = (*INPUT_FORM, "max_input_len", "max_target_len", "task_id", "bucket_decode_len")
    params = params.replace(
        PROGRAM, **{name: student[name] for name in names}, long_inputs="truncate"
    )
    if params.is_decoder_only != student.is_decoder_only:
        raise UserError(
            "Only one of it and the student has an encoder, so they read different inputs. Choose "
            "a teacher of the student's kind, or train on its pseudo-labels."
        )
    if params.global_slots != student.global_slots:
        raise UserError(
            f"It has {params.global_slots} global tokens, and the student {student.global_slots}. "
            "Choose a teacher with as many, or train on its pseudo-labels."
        )
    return place, params


@contextlib.contextmanager
def _blamed(student: Params) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"teacher={overrides.spell(student.teacher)}: {error}") from error
