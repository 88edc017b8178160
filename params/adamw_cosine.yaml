# AdamW with a cosine schedule, on the sample data. Evaluation reads longer inputs than training.
base: small
values:
  train_pattern: data/sample.jsonl
train:
  optimizer_name: adamw
  learning_rate: 3e-4
  learning_rate_schedule: cosine
  weight_decay: 0.01
  max_gradient_norm: 1
  num_epochs: 10
  batch_size: 4
  max_input_len: 256
eval:
  batch_size: 32
  beam_size: 4
