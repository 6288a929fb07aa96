"""The OpenAI API over one model."""
