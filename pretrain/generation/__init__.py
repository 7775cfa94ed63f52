"""Token generation: sampling, beam search and mask infilling."""
