"""The ways in which models write tool calls and reasoning.

To add one, subclass `ToolFormat` as hermes.py does, and list it in `FORMATS` in detection.py.
"""
