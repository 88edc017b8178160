# With --train_init_checkpoint=hf:google/flan-t5-base: the best summarizer that we get from 2 cores.
# FLAN's own training included AESLC's training split. T5's, for aeslc_t5.yaml, did not.
base: fine_tune
values:
  train_pattern: tfds:aeslc-train
  dev_pattern: tfds:aeslc-validation
  test_pattern: tfds:aeslc-test
  input_prefix: "Write a subject line for this email:"
  max_input_len: 128
  max_target_len: 32
  eval_every_ratio: 0
train:
  lora_rank: 8
  dropout: 0
  train_steps: 80
eval:
  min_decode_len: 4
  max_decode_len: 16
