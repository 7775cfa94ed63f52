"""Build pretraining batches from a token store, as pure functions of the seed and the row indices."""
