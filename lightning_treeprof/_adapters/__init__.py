"""Turn a Trainer or a plain loop into the steps and epochs of a run."""
