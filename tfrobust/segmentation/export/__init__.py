"""Export to ONNX, and the backend that runs it. Only the export loads TensorFlow."""
