"""HTTP handling that every protocol shares: access, limits, backpressure and shutdown."""
