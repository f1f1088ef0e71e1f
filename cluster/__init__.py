"""The Ray side of an engine: starting or joining Ray, placing the actors, and replacing those that are lost."""
