"""Launching and managing jobs locally and on SSH hosts, Slurm, Kubernetes and Cloud TPU VMs."""
