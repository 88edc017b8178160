"""What a model does only when its ops run one by one: it traces a stack's layer once."""

import dataclasses

import numpy as np
import pytest

from pegasus.backend import tf
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows
from tests.models.test_architectures import PACKED, assert_close
from tests.models.test_trainable import made
from tests.support import flat, gradients

SIDES = [Rows(*side) for side in PACKED[0]]


def traced(step, **fields):
    step = dataclasses.replace(step, model=dataclasses.replace(step.model, **fields))
    return tf.function(
        lambda state: step.gradients(state, *tf.nest.map_structure(tf.constant, SIDES), [1, 2]),
        autograph=False,
    )


def products(function, state):
    """Lists those of the layers that a result depends on. TensorFlow prunes the others."""
    found = []
    for layer in function.get_concrete_function(state).graph.as_graph_def().library.function:
        nodes, needed = {node.name: node for node in layer.node_def}, list(layer.ret.values())
        for tensor in needed:
            if node := nodes.pop(tensor.partition(":")[0], None):
                needed += node.input
                found += [node.attr["equation"].s.decode()] * (node.op == "Einsum")
    return found


@pytest.mark.parametrize("name", ["transformer", "t5"])
def test_the_loss_and_gradients_stay_even_with_dropout(name):
    step, state = made(name, num_encoder_layers=2, num_decoder_layers=2, dropout=0.3)
    expected_loss, expected = gradients(step, state, PACKED[:1])
    function = traced(step, without_xla=True)
    state = tf.nest.map_structure(tf.constant, state)
    loss, found = function(state)
    assert float(loss[0]) == pytest.approx(expected_loss, rel=1e-5)
    assert_close(flat({name: found[name] for name in expected}), flat(expected))


def test_frozen_kernels_get_no_gradient():
    step, state = made("transformer", lora_rank=2)
    function = traced(step, without_xla=True)
    found = products(function, tf.nest.map_structure(tf.constant, state))
    # Each of the 16 dense layers has LoRA's two matrices to train, and not its own.
    assert found.count("ni,no->io") == 2 * 16


def test_each_layer_drops_other_features():
    dropout = Dropout(0.5, tf.constant([1, 2]))
    masks = {
        np.asarray(dropout.for_layer(layer).attention_mask([8, 8], f"weights/{site}")).tobytes()
        for layer in ("encoder/layer_0", "encoder/layer_1", "decoder/layer_0")
        for site in (0, 1)
    }
    assert len(masks) == 6
