# UCI Bank Marketing as published (data/README.md says where to get it):
#   dlrm train configs/bank.yaml --train bank-additional.csv --out runs/bank
data:
  label: y
  ignore: [duration]  # A call's length is known only once its outcome is.
