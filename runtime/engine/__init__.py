"""Continuous batching: jobs in, token events out. engine.py has the loop."""
