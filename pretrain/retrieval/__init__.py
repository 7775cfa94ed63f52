"""Two-stage FAQ retrieval: a first stage selects candidates, and an optional reranker reorders them."""
