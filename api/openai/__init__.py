"""The OpenAI API without its transport. The server and the batch job both use it."""
