"""Readers, the tokenizer, shards and batches."""
