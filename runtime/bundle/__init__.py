"""Bundles on disk: their manifest, their files, and the cache that holds them."""
