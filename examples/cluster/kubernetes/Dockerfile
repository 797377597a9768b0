# The image for daemonset.yaml. From the root of the repository, with Python 3.11:
#   make wheel
#   docker build --file examples/cluster/kubernetes/Dockerfile --tag registry.example.com/nccl-prof:1 dist
FROM python:3.11-slim
COPY nccl_prof-*-cp311-*.whl /tmp/
RUN pip install --no-cache-dir --only-binary :all: /tmp/nccl_prof-*.whl
