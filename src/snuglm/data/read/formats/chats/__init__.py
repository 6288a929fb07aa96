"""Chat exports, one file for each service. Each message is a document."""
