"""Training tasks: pretraining objectives, fine-tuning heads and their metrics."""
