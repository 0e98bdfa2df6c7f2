# The reference's Criteo Terabyte model. It caps a table by keeping the most frequent ids,
# where the reference takes them modulo the cap.
#   dlrm train configs/criteo-terabyte.yaml --train day_0 --train day_1 --valid day_2 --out runs/tb
data:
  statistics: []
  min_count: 1
  max_ids: 10000000
  numeric_transform: criteo
  numeric_buckets: 0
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
  lr: 0.1
  table_lr: 0.1
  table_prior: 0
  average: false
  weight_decay: 0
  table_weight_decay: 0
training:
  unknown_rate: 0
  batch_size: 2048
  epochs: 1
  patience: 0
