out: /example/run
seed: 0
device: auto
devices: null
kernels: auto
replay: true
data:
  train:
  - /example/store
  valid: []
  holdout: auto
  valid_fraction: 0.1
  negative_rate: 1.0
  label: click
  regression: []
  positive: null
  weight: null
  user: null
  features: []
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
  quoted: null
  list_separator: '|'
  missing: []
  decimal: null
  time_format: null
  duration_unit: null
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
  statistics: auto
  overrides: {}
inputs:
  dense: null
  table_rows: null
  ids_per_bag: 1
model:
  network: null
  options: {}
  dim: 3
  members: 2
  bottom:
  - 4
  top:
  - 4
  experts: 1
  interaction: dot
  itself: false
  cross_layers: 3
  cross_rank: 64
  first_order: true
  wide_inputs: 4
  dropout: 0.0
  loss: bce
  label_weights: {}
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
  table_name: null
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
  stop_on: log_loss
  patience: null
  learn_held_out: true
  unknown_rate: 0.01
  log_every_steps: 50
  precision: fp32
  init_from: null
  profile: false
  stall_seconds: 300.0
checkpoint:
  every_steps: null
  every_minutes: 10.0
  keep: 2
