name: fashion-mnist-search
entrypoint: trial:FashionTrial
hyperparameters:
  global_batch_size: 64
  learning_rate: {type: log, base: 10, minval: -3, maxval: -0.5}
  momentum: {type: double, minval: 0.0, maxval: 0.95}
searcher:
  name: adaptive_asha
  metric: accuracy
  smaller_is_better: false
  time_metric: batches
  max_time: 938 # one epoch
  max_trials: 16
  mode: aggressive # with so few trials, a second bracket costs more than it finds
reproducibility:
  experiment_seed: 1
