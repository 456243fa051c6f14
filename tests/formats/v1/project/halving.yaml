name: halving
entrypoint: line:Line
hyperparameters:
  unused: {type: categorical, vals: [1, 2]}
searcher: {name: async_halving, metric: weight, max_length: {batches: 4}, max_trials: 2, num_rungs: 2, max_concurrent_trials: 1}
