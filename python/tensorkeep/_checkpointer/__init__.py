"""Checkpoints of a training run: taken quickly, written in the background, resumed exactly."""
