"""LoRA adapters: finding them, reading PEFT's files, and fitting their matrices to a bundle."""
