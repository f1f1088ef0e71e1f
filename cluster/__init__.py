"""Starting or joining Ray, placing the actors, and owning them."""
