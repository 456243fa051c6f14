# The image of the manifests beside this file. From the repository's root:
#   docker build -f examples/pytorchjob/Dockerfile -t fashion-mnist:1 examples
FROM python:3.11-slim
RUN pip install --no-cache-dir numpy tensorboard torch==2.13.0
COPY . /opt/examples
