"""Turns requests into engine jobs, and engine events into replies. `LLM` and the server both use it."""
