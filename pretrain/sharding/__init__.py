"""The device mesh, the sharding of arrays over it, and the capabilities of its devices."""
