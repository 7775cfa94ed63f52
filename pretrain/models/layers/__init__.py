"""The layers that blocks and output heads are built from."""
