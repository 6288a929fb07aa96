"""The transformer, its loss, adapters and growth."""
