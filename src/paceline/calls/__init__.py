"""A function as a job: send it with its arguments, call it in each rank, bring the outcome back."""
