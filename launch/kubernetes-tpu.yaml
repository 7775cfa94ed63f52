# A v5e slice of 16 chips on GKE. Use gs:// paths in the command, and give the service account access to the bucket.
kind: kubernetes
image: pretrain:tpu
pods: 4
tpus_per_pod: 4
node_selector:
  cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
  cloud.google.com/gke-tpu-topology: 4x4
service_account: pretrain
