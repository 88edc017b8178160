"""A TensorFlow SavedModel from texts to summaries, with the tokenizer and our search inside."""

import pathlib

import numpy as np
import tensorflow_text

from pegasus.backend.tensorflow import quietly, tf
from pegasus.checkpoints.trained import TrainedModel
from pegasus.errors import UserError
from pegasus.inference.search import Search
from pegasus.params import extensions
from pegasus.params.schema import Params
from pegasus.text.vocabulary import InputPrefix, Vocabulary, convert
from pegasus.text.vocabulary.interface import NEWLINE

_BLANK = r"[\s\p{Z}\x{0b}\x{1c}-\x{1f}\x{85}]*"  # What str.strip takes away.


def check(params: Params, vocabulary: Vocabulary) -> None:
    if "tensorflow" not in extensions.MODELS.find(params.model_name).engines:
        raise UserError(
            f'A SavedModel cannot hold your model "{params.model_name}", which is registered for '
            "JAX alone. Write it for both engines."
        )
    if vocabulary.has_prompt:
        raise UserError("A SavedModel cannot hold a model's prompt. Use huggingface.")
    convert.to_sentencepiece(vocabulary)


def write(trained: TrainedModel, directory: pathlib.Path, name: str) -> None:
    params, text = trained.params, GraphText(trained.params, trained.vocabulary)
    search = Search.from_params(trained.model, params)
    served = tf.Module()
    served.pieces = text.pieces
    with tf.device("CPU"):
        served.weights = {
            name: tf.Variable(np.asarray(w), trainable=False) for name, w in trained.weights.items()
        }

    def of_a_batch(ids: tf.RaggedTensor) -> tf.Tensor:
        weights = {name: weight.read_value() for name, weight in served.weights.items()}
        spelled_B = tf.strings.reduce_join(tf.strings.as_string(ids), 1, separator=" ")
        keys_B = tf.cast(tf.strings.to_hash_bucket_fast(spelled_B, 2**31), tf.int32)
        keys_B = tf.bitwise.bitwise_xor(keys_B, params.seed)
        lengths_B = tf.cast(ids.row_lengths(), tf.int32)
        return search.whole(weights, ids.to_tensor(), lengths_B, keys_B)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "inputs")], autograph=False)
    def summarize(inputs: tf.Tensor) -> tf.Tensor:
        ids, size = text.encode(inputs), params.examples_at_once
        # Like lengths go together, a batch at a time, so any number of texts fits in memory.
        order = tf.argsort(ids.row_lengths())

        def add_batch(first: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            rows = order[first : first + size]
            decoded = of_a_batch(tf.gather(ids, rows))
            return first + size, tf.tensor_scatter_nd_update(outputs, rows[:, None], decoded)

        _, outputs = tf.while_loop(
            lambda first, _: first < tf.size(inputs),
            add_batch,
            (0, tf.zeros([tf.size(inputs), params.max_decode_len], tf.int32)),
            parallel_iterations=1,
        )
        return tf.where(tf.strings.regex_full_match(inputs, _BLANK), "", text.decode(outputs))

    served.summarize = summarize
    signature = tf.function(
        lambda inputs: {"summaries": summarize(inputs)}, summarize.input_signature, autograph=False
    )
    with quietly():
        tf.saved_model.save(served, str(directory), signature)


class GraphText:
    """Does what `Vocabulary` and `ExampleEncoder` do to a text, as TensorFlow ops."""

    def __init__(self, params: Params, vocabulary: Vocabulary) -> None:
        model, self._offset = convert.to_sentencepiece(vocabulary)
        self.pieces = tensorflow_text.SentencepieceTokenizer(model)
        self._vocabulary, self._slots = vocabulary, params.input_width
        prefix = InputPrefix.from_params(params, vocabulary)
        self._prefix = [0] * params.global_slots + list(vocabulary.leading_ids)
        self._prefix += prefix.ids(params.task_id, params.asked_length)

    def encode(self, texts_B: tf.Tensor) -> tf.RaggedTensor:
        vocabulary, count = self._vocabulary, tf.size(texts_B)
        if vocabulary.keeps_newlines:
            texts_B = tf.strings.regex_replace(texts_B, "\n", NEWLINE)
        prefix = tf.tile(tf.constant([self._prefix], tf.int32), [count, 1])
        ids = tf.concat([prefix, self.pieces.tokenize(texts_B) + self._offset], 1)
        if not vocabulary.follows_the_original:
            ids = ids[:, : self._slots - 1]
        return tf.concat([ids, tf.fill([count, 1], vocabulary.eos_id)], 1)[:, : self._slots]

    def decode(self, ids_BxL: tf.Tensor) -> tf.Tensor:
        vocabulary = self._vocabulary
        kept_BxL = tf.cumsum(tf.cast(ids_BxL == vocabulary.eos_id, tf.int32), 1) == 0
        is_text_BxL = tf.gather(list(map(vocabulary.is_text, range(vocabulary.num_ids))), ids_BxL)
        if vocabulary.follows_the_original:
            texts_B = self._with_reserved_ids(ids_BxL, kept_BxL, is_text_BxL)
        else:
            kept_BxL &= is_text_BxL & (ids_BxL != vocabulary.unknown_id)
            texts_B = self._joined(tf.ragged.boolean_mask(ids_BxL, kept_BxL))
        if vocabulary.writes_newlines:
            texts_B = tf.strings.regex_replace(texts_B, NEWLINE, "\n")
        return texts_B

    def _with_reserved_ids(
        self, ids_BxL: tf.Tensor, kept_BxL: tf.Tensor, is_text_BxL: tf.Tensor
    ) -> tf.Tensor:
        """Decodes as the original does: runs of text and reserved ids, joined by spaces.

        P is the number of such parts in a row.
        """
        follows_text_BxL = tf.pad(is_text_BxL[:, :-1], [[0, 0], [1, 0]])
        opens_BxL = kept_BxL & ~(is_text_BxL & follows_text_BxL)
        firsts_BxP = tf.ragged.boolean_mask(ids_BxL, opens_BxL)
        is_text_P, opens_N = is_text_BxL[opens_BxL], opens_BxL[kept_BxL]
        ids_N = tf.where(is_text_BxL, ids_BxL, self._vocabulary.unknown_id)[kept_BxL]
        runs_P = self._joined(tf.RaggedTensor.from_row_starts(ids_N, tf.where(opens_N)[:, 0]))
        parts_P = tf.where(is_text_P, runs_P, "<" + tf.strings.as_string(firsts_BxP.values) + ">")
        texts_B = tf.strings.reduce_join(firsts_BxP.with_values(parts_P), 1, separator=" ")
        reserved_BxP = firsts_BxP.with_values(~is_text_P)
        ends = (reserved_BxP[:, :1], reserved_BxP[:, -1:])
        before_B, after_B = (tf.where(tf.reduce_any(end, 1), " ", "") for end in ends)
        return before_B + texts_B + after_B

    def _joined(self, ids: tf.RaggedTensor) -> tf.Tensor:
        return self.pieces.detokenize(ids - self._offset)
