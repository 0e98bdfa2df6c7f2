# UCI Adult as published, without a header (data/README.md says where to get it):
#   dlrm train configs/adult.yaml --train adult.data --out runs/adult
data:
  columns: [age, workclass, fnlwgt, education, education_num, marital_status, occupation,
            relationship, race, sex, capital_gain, capital_loss, hours_per_week, native_country,
            income]
  label: income
  positive: ">50K"
