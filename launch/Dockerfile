# Build from the repository root: docker build -f launch/Dockerfile --build-arg EXTRAS=tpu -t pretrain:tpu .
FROM python:3.14-slim
ARG EXTRAS=cuda,wandb
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY configs /source/configs
COPY pretrain /source/pretrain
RUN pip install --no-cache-dir -c /source/constraints.txt "/source[${EXTRAS}]"
ENTRYPOINT ["pretrain"]
