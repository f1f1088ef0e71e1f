"""The calling side of an engine, which `LLM` and `AsyncLLM` share."""
