"""File discovery and one record reader per file format, shared by corpora and labeled datasets."""
