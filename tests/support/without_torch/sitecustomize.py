"""Hides torch from a process that has this folder in its PYTHONPATH."""

import sys

sys.modules["torch"] = None
