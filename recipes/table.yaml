# An MLP that classifies wines into three cultivars from a CSV table. It trains in about a second.
#
#   fulmen fit --config recipes/table.yaml --run_dir runs/wine
#   fulmen test --run_dir runs/wine
#   fulmen predict --run_dir runs/wine --data.predict_path recipes/wine.csv
#
# wine.csv is the Wine dataset of S. Aeberhard and M. Forina, from the UCI Machine Learning
# Repository (https://archive.ics.uci.edu/dataset/109/wine, CC BY 4.0), as distributed with scikit-learn.
seed_everything: 1
trainer:
  max_epochs: 40
  log_every_n_steps: 5
model:
  class_path: Mlp
  init_args: {hidden: [32], dropout: 0.1}
data:
  class_path: Table
  init_args:
    path: recipes/wine.csv
    target: cultivar
    batch_size: 16
    val_fraction: 0.15
    test_fraction: 0.2
optimizer:
  class_path: AdamW
  init_args: {lr: 3e-3}
