"""Child processes, logs, progress bars and the limits of this machine."""
