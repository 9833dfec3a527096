"""Settings from flags, environment variables and YAML."""
