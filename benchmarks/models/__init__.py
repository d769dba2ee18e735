"""Whole networks, from ONNX files and through torch.compile."""
