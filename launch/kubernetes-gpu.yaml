# Four nodes of eight GPUs. The image is built from launch/Dockerfile.
kind: kubernetes
image: pretrain:cuda
pods: 4
gpus_per_pod: 8
tolerations: [nvidia.com/gpu]
volumes:
  shared-data: /shared  # a ReadWriteMany claim
workdir: /shared
secrets: [WANDB_API_KEY]  # kubectl create secret generic pretrain --from-env-file=FILE
