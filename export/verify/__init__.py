"""Independent results to check a bundle against: from transformers, and from its graph in NumPy."""
