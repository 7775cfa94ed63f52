# A spot slice of 32 chips, created if it does not exist. Use gs:// paths in the command.
kind: tpu
name: pretrain-slice
project: my-project
zone: us-west4-a
accelerator: v5litepod-32
runtime: v2-alpha-tpuv5-lite
spot: true
restarts: 50  # each preemption uses one restart
python: ~/venv/bin/python
# Build the wheel with `python -m build`.
setup: >-
  test -x ~/venv/bin/pretrain || {
  gcloud storage cp gs://my-bucket/pretrain-0.2.0-py3-none-any.whl . && python3 -m pip install uv &&
  python3 -m uv venv --python 3.14 ~/venv &&
  python3 -m uv pip install --python ~/venv './pretrain-0.2.0-py3-none-any.whl[tpu]'; }
