"""Kernels of our own, compiled at run time. Each takes the place of several passes over memory."""
