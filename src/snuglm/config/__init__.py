"""Settings, and nothing else. Imports no torch."""
