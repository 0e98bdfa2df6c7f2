out: /example/run
seed: 0
device: auto
devices: null
kernels: auto
data:
  train:
  - /example/store
  valid: []
  holdout: auto
  valid_fraction: 0.1
  negative_rate: 1.0
  label: click
  positive: null
  weight: null
  categorical:
  - user
  - item
  numeric:
  - price
  lists:
  - tags
  timestamps:
  - time
  ignore: []
  columns: []
  delimiter: null
  list_separator: '|'
  decimal: null
  time_format: null
  hex_ids: false
  encoding: utf-8
  skip_bad_rows: false
  min_count: 5
  max_ids: null
  hash_rows: null
  numeric_transform: auto
  numeric_buckets: 64
  timestamp_tables:
  - bucket
  - hour
  - weekday
  - day
  overrides: {}
inputs:
  dense: null
  table_rows: null
  ids_per_bag: 1
model:
  dim: 3
  bottom:
  - 4
  top:
  - 4
  interaction: dot
  itself: false
  cross_layers: 3
  cross_rank: 64
  first_order: true
  dropout: 0.0
  loss: bce
  init: base_rate
tables:
  init:
    mean: 0.0
    std: 0.01
  pooling: sum
  dtype: fp32
  placement: auto
  shard_above_rows: 100000
optimizer:
  name: adagrad
  lr: 0.03
  table_lr: null
  table_prior: 0.1
  average: true
  weight_decay: 0.0
  table_weight_decay: 0.0
  warmup_steps: 0
  decay_start: 0
  decay_steps: 0
training:
  batch_size: 16
  epochs: null
  max_steps: 3
  shuffle: true
  valid_every_steps: null
  patience: 4
  log_every_steps: 50
  precision: auto
  init_from: null
  profile: false
  stall_seconds: 300.0
checkpoint:
  every_steps: null
  every_minutes: 10.0
  keep: 2
