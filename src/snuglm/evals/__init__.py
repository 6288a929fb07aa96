"""Scoring a finished model."""
