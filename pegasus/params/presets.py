"""Sets for one's own data, by model size or for published weights, and the demo."""

import dataclasses

from pegasus.params import registry
from pegasus.params.schema import Params


def _preset(hidden_size: int, layers: int, learning_rate: float, num_epochs: int) -> Params:
    return Params(
        hidden_size=hidden_size,
        filter_size=4 * hidden_size,
        num_heads=hidden_size // 64,
        num_encoder_layers=layers,
        num_decoder_layers=layers,
        learning_rate=learning_rate,
        num_epochs=num_epochs,
        warmup_ratio=0.05,
        eval_every_ratio=0.1,
        batch_size=16,
    )


SIZES = {
    "small": _preset(256, layers=3, learning_rate=1e-2, num_epochs=5),
    "base": _preset(768, layers=12, learning_rate=5e-3, num_epochs=5),
    # Lower, because a model of this size normally starts from published weights.
    "large": _preset(1024, layers=16, learning_rate=1e-3, num_epochs=3),
}
for _name, _params in SIZES.items():
    registry.register_built_in(_name, _params)
# The checkpoint brings the architecture, so the rate must suit weights of any size.
registry.register_built_in(
    "fine_tune",
    dataclasses.replace(
        SIZES["large"],
        adafactor_relative_rate=False,
        learning_rate_schedule="linear",
        label_smoothing=0.0,
        beam_size=4,
        unfinished_beams_compete=True,
    ),
)
registry.register_built_in(
    "demo",
    Params(
        train_pattern="synthetic:train",
        dev_pattern="synthetic:validation",
        test_pattern="synthetic:test",
        max_input_len=128,
        max_target_len=16,
        max_decode_len=16,
        vocab_size=400,
        hidden_size=64,
        filter_size=128,
        num_heads=4,
        num_encoder_layers=1,
        num_decoder_layers=1,
        train_steps=1000,
        batch_size=32,
        learning_rate=0.01,
        warmup_ratio=0.05,
    ),
)
