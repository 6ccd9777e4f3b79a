"""The Checkpointer: steps of a run, saved in the background and resumed exactly."""
