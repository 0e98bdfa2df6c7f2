# The model of the Criteo Terabyte benchmark, on the Kaggle tables capped at 1M rows.
inputs:
  dense: 13
  ids_per_bag: 1
  table_rows:
    [1460, 583, 1000000, 1000000, 305, 24, 12517, 633, 3, 93145, 5683, 1000000, 3194, 27, 14992,
     1000000, 10, 5652, 2173, 4, 1000000, 18, 15, 286181, 105, 142572]
model:
  dim: 64
  bottom: [512, 256]
  top: [512, 512, 256]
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
