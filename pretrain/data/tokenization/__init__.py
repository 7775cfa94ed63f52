"""Tokenizers behind one interface, special token templates, chat templates and text segmentation."""
