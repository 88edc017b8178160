# The tutorial's config. Train with --train_init_checkpoint=hf:google-t5/t5-small.
base: fine_tune
values:
  train_pattern: data/notices.csv
  input_field: notice
  target_field: headline
  dev_share: 0.1
train:
  num_epochs: 2
