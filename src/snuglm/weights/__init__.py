"""Finding, downloading, reading and exporting models."""
