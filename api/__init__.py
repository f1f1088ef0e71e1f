"""The interfaces to an engine: `LLM`, `AsyncLLM` and the OpenAI API."""
