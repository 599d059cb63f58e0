"""A run, from its first step to its checkpoint: its folder, stopping and resuming."""
