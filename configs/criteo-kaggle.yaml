# The reference's Criteo Kaggle model.
#   dlrm train configs/criteo-kaggle.yaml --train train.txt --out runs/kaggle
data:
  statistics: []
  min_count: 1
  numeric_transform: criteo
  numeric_buckets: 0
model:
  dim: 16
  bottom: [512, 256, 64]
  top: [512, 256]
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
  lr: 0.1
  table_lr: 0.1
  table_prior: 0
  average: false
  weight_decay: 0
  table_weight_decay: 0
training:
  unknown_rate: 0
  batch_size: 128
  epochs: 1
  patience: 0
