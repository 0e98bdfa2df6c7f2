# DLRM-DCNv2, the model of MLPerf Training's current recommendation benchmark. The benchmark
# widens Criteo's ids into synthetic bags; this trains on whatever ids or lists the log has.
#   dlrm train configs/mlperf-dcnv2.yaml --train 'train/day_*' --valid day_23 --devices 8 --out runs/dcn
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
  interaction: cross
  cross_layers: 3
  cross_rank: 512
  first_order: false
  dropout: 0
  loss: bce
  init: dlrm
tables:
  init: dlrm
  pooling: sum
optimizer:
  name: adagrad
  lr: 0.005
  table_lr: 0.005
  table_prior: 0
  average: false
  weight_decay: 0
  table_weight_decay: 0
training:
  unknown_rate: 0
  batch_size: 65536
  epochs: 1
  patience: 0
