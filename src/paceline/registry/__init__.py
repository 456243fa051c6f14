"""Turn weights from anywhere into a version of a model: safetensors, and where they came from."""
