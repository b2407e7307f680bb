"""Writes a pipeline as ONNX models, for TensorRT and ONNX Runtime. It needs the extra `[onnx]`."""
