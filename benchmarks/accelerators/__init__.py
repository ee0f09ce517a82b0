"""Compile every optimizer for an H100 or a TPU v5e, on a machine that has neither."""
