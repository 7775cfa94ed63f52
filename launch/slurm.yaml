# Launch from a login node. The job saves two minutes before each time limit, and requeues itself.
kind: slurm
nodes: 8
gpus_per_node: 8
processes_per_node: 1  # or 8, for one process per GPU
time: "24:00:00"
options: [--partition=gpu, --exclusive, --mem=0]
python: ~/pretrain/.venv/bin/python
