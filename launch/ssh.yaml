# Two machines that share a file system, with pretrain installed at the same path on both.
kind: ssh
hosts: [gpu-1, gpu-2]
devices: gpu:8
python: ~/pretrain/.venv/bin/python
workdir: /shared/project
