"""The adapters that an engine knows: their names, their files and the host cache of their weights."""
