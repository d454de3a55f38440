# Fine-tunes an ImageNet ResNet-18 (47 MB, downloaded once) on your images, one directory per class.
#
#   fulmen fit --config recipes/resnet-fine-tune.yaml --data.path photos --run_dir runs/photos
#   fulmen predict --run_dir runs/photos --data.predict_path new-photos
#   fulmen export --run_dir runs/photos --output photo-model
#
# In Python: timm.create_model("local-dir:photo-model", pretrained=True)
seed_everything: 1
trainer:
  max_epochs: 5
  log_every_n_steps: 10
model:
  class_path: ResNet
  init_args: {depth: 18, pretrained: timm/resnet18.a1_in1k}
data:
  class_path: ImageFolder
  init_args: {batch_size: 32, random_resized_crop: 0.35, augment: [flip], num_workers: 2}
optimizer:
  class_path: AdamW
  init_args: {weight_decay: 0.05}
lr_scheduler:
  class_path: OneCycleLR
  init_args: {max_lr: 1e-3}
