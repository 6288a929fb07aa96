"""Kernels of our own for NVIDIA cards, each in place of several of PyTorch's passes over memory."""
