"""What `Vocabulary` and `ExampleEncoder` do to a text, as TensorFlow ops."""

import tensorflow_text

from pegasus.backend import tf
from pegasus.params.schema import Params
from pegasus.text.front import Front
from pegasus.text.vocabulary import NEWLINE, Vocabulary


class GraphText:
    def __init__(self, params: Params, vocabulary: Vocabulary) -> None:
        self.pieces = tensorflow_text.SentencepieceTokenizer(vocabulary.model)
        self._vocabulary, self._max_len = vocabulary, params.max_input_len
        self._front = Front.from_params(params, vocabulary).ids(params.task_id, params.asked_length)

    def encode(self, texts_B: tf.Tensor) -> tf.RaggedTensor:
        vocabulary, count = self._vocabulary, tf.size(texts_B)
        if vocabulary.keeps_newlines:
            texts_B = tf.strings.regex_replace(texts_B, "\n", NEWLINE)
        front = tf.tile(tf.constant([self._front], tf.int32), [count, 1])
        ids = tf.concat([front, self.pieces.tokenize(texts_B) + vocabulary.offset], 1)
        if not vocabulary.follows_the_original:
            ids = ids[:, : self._max_len - 1]
        return tf.concat([ids, tf.fill([count, 1], vocabulary.eos_id)], 1)[:, : self._max_len]

    def decode(self, ids_BxL: tf.Tensor) -> tf.Tensor:
        vocabulary, text_ids = self._vocabulary, self._vocabulary.text_ids
        kept_BxL = tf.cumsum(tf.cast(ids_BxL == vocabulary.eos_id, tf.int32), 1) == 0
        is_text_BxL = (text_ids.start <= ids_BxL) & (ids_BxL < text_ids.stop)
        if vocabulary.follows_the_original:
            texts_B = self._with_reserved_ids(ids_BxL, kept_BxL, is_text_BxL)
        else:
            kept_BxL &= is_text_BxL & (ids_BxL != vocabulary.unknown_id)
            texts_B = self._joined(tf.ragged.boolean_mask(ids_BxL, kept_BxL))
        if vocabulary.keeps_newlines:
            texts_B = tf.strings.regex_replace(texts_B, NEWLINE, "\n")
        return texts_B

    def _with_reserved_ids(
        self, ids_BxL: tf.Tensor, kept_BxL: tf.Tensor, is_text_BxL: tf.Tensor
    ) -> tf.Tensor:
        """A row has P parts, each a run of text or one reserved id, with spaces between them."""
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
        return self.pieces.detokenize(ids - self._vocabulary.offset)
