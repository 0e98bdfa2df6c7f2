# MovieLens ratings joined to their movies, as data/README.md describes.
#   dlrm train configs/movielens.yaml --train train.csv --out runs/movielens
data:
  label: liked
  categorical: [userId, movieId]
  numeric: [year]
  lists: [genres]
  timestamps: [timestamp]
