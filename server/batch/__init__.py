"""`enginebox run-batch`: files in OpenAI's batch format, answered by the routes with no socket between."""
