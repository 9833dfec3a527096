"""Speculative decoding, by prompt lookup or with a draft model. Start at speculation.py."""
