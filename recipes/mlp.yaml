# An MLP on the built-in digits, with random crops and early stopping. It takes seconds.
#
#   fulmen fit --config recipes/mlp.yaml --run_dir runs/mlp
#   fulmen test --run_dir runs/mlp
seed_everything: 1
trainer:
  max_epochs: 200
  callbacks:
    - class_path: EarlyStopping
      init_args: {monitor: val_loss, patience: 15}
model:
  class_path: Mlp
  init_args: {hidden: [256, 128], dropout: 0.1}
data:
  class_path: Digits
  init_args: {batch_size: 32, augment: [{random_crop: 1}]}
optimizer:
  class_path: AdamW
  init_args: {lr: 2e-3}
lr_scheduler:
  class_path: ReduceLROnPlateau
  init_args: {factor: 0.3, patience: 5}
  monitor: val_loss
