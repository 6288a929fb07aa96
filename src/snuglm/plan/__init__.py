"""Predict memory and speed; choose the size and the settings."""
