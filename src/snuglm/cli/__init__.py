"""Flags, tables, progress and exit codes: the only code that prints."""
