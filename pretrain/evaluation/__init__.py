"""Evaluation of language models, fine-tuned heads and word vectors."""
