"""The OpenAI API over HTTP, with the engine in a child process."""
