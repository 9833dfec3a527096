"""The engine's child process, and the server's link to it."""
