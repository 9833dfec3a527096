"""The names by which a checkpoint's tensors, and an adapter's, are known here."""

import re

# The same model is published with and without these, depending on the class that saved it.
_WRAPPERS = re.compile(r"^((_orig_mod|model|language_model|transformer|gpt_neox|decoder|bert|roberta)\.)*")


def plain_name(stored_name: str) -> str:
    name = _WRAPPERS.sub("", stored_name)
    # The first BERT checkpoints have TensorFlow's names for these.
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
