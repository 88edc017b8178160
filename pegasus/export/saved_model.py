"""A TensorFlow SavedModel from texts to summaries, with our own search inside it."""

import pathlib

import numpy as np

from pegasus.backend.tensorflow.library import quietly, tf
from pegasus.checkpoints.trained import TrainedModel
from pegasus.decoding.search import Search, Settings
from pegasus.errors import UserError
from pegasus.export.graph_text import GraphText
from pegasus.params import extensions
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary

_BLANK = r"[\s\p{Z}\x{0b}\x{1c}-\x{1f}\x{85}]*"  # What str.strip takes away.


def check(params: Params, vocabulary: Vocabulary) -> None:
    if "tensorflow" not in extensions.MODELS.find(params.model_name).engines:
        raise UserError(
            f'A SavedModel cannot hold your model "{params.model_name}", which is registered for '
            "JAX alone. Write it for both engines."
        )


def write(trained: TrainedModel, directory: pathlib.Path, name: str) -> None:
    params, text = trained.params, GraphText(trained.params, trained.vocabulary)
    search = Search(trained.model, Settings.from_params(params), trained.vocabulary.eos_id)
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
