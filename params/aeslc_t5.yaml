# With --train_init_checkpoint=hf:google-t5/t5-small: a useful summarizer from 2 cores.
base: fine_tune
values:
  train_pattern: tfds:aeslc-train
  dev_pattern: tfds:aeslc-validation
  test_pattern: tfds:aeslc-test
  max_input_len: 256
  max_target_len: 32
  eval_every_ratio: 0
train:
  train_steps: 300
eval:
  max_decode_len: 16
