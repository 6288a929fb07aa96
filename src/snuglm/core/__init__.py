"""Errors, events, atomic files, units and seeds. Imports no torch."""
