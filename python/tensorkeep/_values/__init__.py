"""What a checkpoint opens as: lazy tensors, records, dotted names, and the walks over them."""
