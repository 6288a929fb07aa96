"""The report's HTML page: what it reads of a run, its charts and its layout."""
