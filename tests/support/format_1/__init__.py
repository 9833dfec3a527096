"""Writes bundles as the first release did, node for node and byte for byte, with no code of today's exporter.

They stand in for the bundles that users have stored. If a test of them fails, change the product and not these
files. A graph that a later release writes differently gets a writer beside these.
"""
