# A small model for AESLC, from scratch: 12 minutes on 2 cores.
base: aeslc_transformer
values:
  hidden_size: 128
  filter_size: 512
  num_heads: 4
  num_encoder_layers: 2
  num_decoder_layers: 2
  max_input_len: 128
  max_target_len: 16
  batch_size: 32
train:
  learning_rate: 0.01
  train_steps: 3000
eval:
  beam_size: 4
