"""Turnout: the Mixture-of-Experts layer for PyTorch on NVIDIA GPUs."""
