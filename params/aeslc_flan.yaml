# With --train_init_checkpoint=hf:google/flan-t5-base: the best summarizer that we get from 2 cores.
# FLAN's own training included AESLC's training split, so it gains more from ranking its own
# summaries than from seeing the references again. T5's, for aeslc_t5.yaml, did not include it.
base: calibrate
values:
  train_pattern: tfds:aeslc-train
  dev_pattern: tfds:aeslc-validation
  test_pattern: tfds:aeslc-test
  input_prefix: "Write a subject line for this email:"
  max_input_len: 128
  max_target_len: 32
  max_decode_len: 16
  eval_every_ratio: 0
train:
  lora_rank: 8
  batch_size: 8
  num_candidates: 6
  train_steps: 250
