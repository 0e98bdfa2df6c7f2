# MLPerf's DLRM, at the table sizes of NVIDIA's single-GPU example. Meant for a GPU.
inputs:
  dense: 13
  ids_per_bag: 1
  table_rows:
    [7912889, 33823, 582469, 245828, 11, 2209, 10667, 104, 4, 968, 15, 8165896, 17139, 2675940,
     7156453, 302516, 12022, 97, 35, 7339, 20046, 4, 7105, 1382, 63, 5554114]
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
