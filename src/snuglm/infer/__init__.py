"""Loading a model, generating and chatting."""
