"""The training loop, and the set-up of pretraining and fine-tuning runs."""
