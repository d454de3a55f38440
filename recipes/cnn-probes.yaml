# Adds probes to the Cnn recipe. The trained weights are bit-identical with and without them.
#
#   fulmen fit --config recipes/cnn.yaml --config recipes/cnn-probes.yaml --run_dir runs/cnn-probed
#
# metrics.csv receives each epoch's fraction of dead units, and artifacts/ their lists and the heat maps.
trainer:
  probes:
    - function: dead_units
      type: ReLU
    - function: heat_map
      tag: conv
      limit: first
      triggers: [on_train_start, on_validation_start]
