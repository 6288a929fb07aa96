"""Reporting what a machine has, and proving that its device works."""
