"""The rules of a hyperparameter search. No I/O, and light enough for a pod."""
