"""Conversations, and their tokens."""
