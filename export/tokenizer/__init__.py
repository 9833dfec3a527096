"""Turns a checkpoint's tokenizer files into one tokenizer.json and a chat template."""
