"""What the objects of NumPy, torch and JAX mean. None of them is imported before its user does."""
