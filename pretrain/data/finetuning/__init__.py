"""Fine-tuning data: labeled examples, their columns and labels, and their packing into batches."""
