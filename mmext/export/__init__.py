"""Writing a model as an ONNX file or a ``torch.export`` program, and checking that file."""
