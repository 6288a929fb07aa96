"""Load, generate, chat and score."""
