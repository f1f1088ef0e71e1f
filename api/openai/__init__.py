"""The OpenAI API without its transport: the server and the batch job both answer through this."""
