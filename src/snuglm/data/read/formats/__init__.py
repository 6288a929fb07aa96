"""One module for each way that text is stored, and what they share. `registry` has the table."""
