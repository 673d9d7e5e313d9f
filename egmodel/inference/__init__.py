"""Sliding-window inference: the engine, the fused head and int8 quantization."""
