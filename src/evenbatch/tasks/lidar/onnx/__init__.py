"""Write a model as an ONNX file, and run such a file."""
