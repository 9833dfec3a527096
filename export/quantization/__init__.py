"""Quantised weights: reading the formats that checkpoints store, and rounding plain weights."""
