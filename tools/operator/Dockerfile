# An image for `paceline operator install --image`. The operator's own code travels in a ConfigMap,
# so this need not be built again for each release. From the repository's root:
#   docker build -f tools/operator/Dockerfile -t paceline-operator:1 .
FROM python:3.11-slim
COPY constraints.txt /tmp/
RUN pip install --no-cache-dir -c /tmp/constraints.txt kubernetes pydantic
USER 65532
