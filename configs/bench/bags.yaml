# Long bags: 100 ids from each of 8 tables.
inputs:
  dense: 512
  ids_per_bag: 100
  table_rows:
    [1000000, 1000000, 1000000, 1000000, 1000000, 1000000, 1000000, 1000000]
model:
  dim: 64
  bottom: [512]
  top: [1024, 1024, 1024]
  interaction: dot
  first_order: false
  dropout: 0
  loss: bce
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
