"""Token stores: tokenized corpora in memory-mappable shards, and the resumable jobs that build them."""
