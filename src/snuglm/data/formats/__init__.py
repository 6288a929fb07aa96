"""One module for each way that text is stored."""
