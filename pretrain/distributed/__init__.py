"""Coordination between the processes of a multi-process job."""
