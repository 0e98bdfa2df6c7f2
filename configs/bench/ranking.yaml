# A ranker with three labels, which attends over the user's last 50 items. C2 is the item.
data:
  label: [click, long_view, like]
  sequences: {history: C2}
  max_length: 50
inputs:
  dense: 13
  ids_per_bag: 1
  table_rows: [1000000, 1000000, 100000, 10000, 1000, 1000, 100, 100, 24, 7]
model:
  dim: 32
  bottom: [256, 64]
  top: [512, 256]
  interaction: dot
  first_order: false
  dropout: 0
  init: dlrm
tables:
  init: dlrm
  pooling: sum
optimizer:
  name: sgd
  lr: 0.01
  table_lr: 0.01
  table_prior: 0
  average: false
  weight_decay: 0
  table_weight_decay: 0
  warmup_steps: 0
training:
  batch_size: 2048
