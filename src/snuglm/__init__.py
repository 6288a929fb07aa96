"""Train a language model on the machine you actually have."""
