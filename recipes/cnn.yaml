# Two convolutions on Fashion-MNIST. It takes a few minutes on two cores.
#
#   sudo apt-get install dataset-fashion-mnist
#   fulmen fit --config recipes/cnn.yaml --run_dir runs/cnn
#   fulmen test --run_dir runs/cnn
#
# If the four files are elsewhere, add --data.path DIRECTORY to `fit`.
seed_everything: 1
trainer:
  max_epochs: 8
model:
  class_path: Cnn
  init_args: {dropout: 0.3}
data:
  class_path: Idx
  init_args: {path: /usr/share/datasets/fashion-mnist, batch_size: 64}
optimizer:
  class_path: Adam
lr_scheduler:
  class_path: OneCycleLR
  init_args: {max_lr: 2e-3}
