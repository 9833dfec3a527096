"""The `enginebox` command."""
