# MLPerf's DLRM, at its published table sizes (ids capped at 40M). Meant for several GPUs.
inputs:
  dense: 13
  ids_per_bag: 1
  table_rows:
    [39884406, 39043, 17289, 7420, 20263, 3, 7120, 1543, 63, 38532951, 2953546, 403346, 10,
     2208, 11938, 155, 4, 976, 14, 39979771, 25641295, 39664984, 585935, 12972, 108, 36]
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
  lr: 0.01
  table_lr: 0.01
  table_prior: 0
  average: false
  weight_decay: 0
  table_weight_decay: 0
  warmup_steps: 0
training:
  batch_size: 65536
