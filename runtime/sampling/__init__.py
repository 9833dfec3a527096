"""How a token is chosen from a row of logits: the parameters, and their definition in NumPy."""
