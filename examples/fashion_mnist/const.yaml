name: fashion-mnist
entrypoint: python3 -m determined.launch.torch_distributed python3 train.py
hyperparameters:
  global_batch_size: 128
  learning_rate: 0.01
  momentum: 0.5
searcher:
  name: single
  metric: accuracy
  smaller_is_better: false
  max_length:
    epochs: 5
resources:
  slots_per_trial: 2
min_validation_period:
  epochs: 1
min_checkpoint_period:
  batches: 100
reproducibility:
  experiment_seed: 1
