"""Everything that differs between devices."""
