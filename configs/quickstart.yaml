# A short run on a generated log. Copy it as a start for your own: docs/configuration.md has every key.
#   dlrm generate clicks.csv --rows 100000
#   dlrm train configs/quickstart.yaml --train clicks.csv --out runs/quickstart
data:
  label: label
training:
  epochs: 2
