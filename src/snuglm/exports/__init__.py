"""Hugging Face folders, GGUF files, adapters and grown models."""
