"""Loading trained models, and running them for prediction and generation."""
