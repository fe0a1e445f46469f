"""Calls the hooks and applies their edits to a model's tensors and optimizer state. It is trainer-independent."""
