"""Selects the mesh, micro-batch size and rematerialization of a run from estimates of its memory and FLOPs."""
