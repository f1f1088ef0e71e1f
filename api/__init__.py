"""The Python interfaces: `LLM` and `AsyncLLM`."""
