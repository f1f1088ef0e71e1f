"""Settings, errors and the messages between actors. Nothing here imports torch or Ray."""
