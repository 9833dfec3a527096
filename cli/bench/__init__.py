"""The parts of `enginebox bench`."""
