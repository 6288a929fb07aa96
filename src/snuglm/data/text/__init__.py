"""From documents to the token shards that pretraining reads."""
