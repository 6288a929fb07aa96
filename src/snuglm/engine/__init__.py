"""Build a model on devices and take one step."""
