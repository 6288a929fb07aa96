"""Checkpoints, run folders and hubs."""
