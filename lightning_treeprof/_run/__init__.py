"""The `Run` that adapters drive: its steps and epochs, which steps are sampled, and how it ends."""
