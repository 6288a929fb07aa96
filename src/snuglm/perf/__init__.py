"""Doctor, bench, profile and report."""
