"""Compile every optimizer for TPU v5e and H100, on a machine that has neither."""
