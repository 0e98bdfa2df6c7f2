# The model of MLPerf Training's first recommendation benchmark, on Criteo Terabyte.
#   dlrm train configs/mlperf.yaml --train 'train/day_*' --valid day_23 --devices 8 --out runs/mlperf
data:
  statistics: []
  min_count: 1
  max_ids: 40000000
  numeric_transform: criteo
  numeric_buckets: 0
model:
  dim: 128
  bottom: [512, 256]
  top: [1024, 1024, 512, 256]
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
  lr: 1.0
  table_lr: 1.0
  table_prior: 0
  average: false
  weight_decay: 0
  table_weight_decay: 0
training:
  unknown_rate: 0
  batch_size: 2048
  epochs: 1
  patience: 0
