"""From people's files, folders and archives to documents and records."""
