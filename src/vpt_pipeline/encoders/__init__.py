"""Frozen text encoders: checkpoints, the vector cache, the torch and ONNX back ends, and int8 quantization."""
