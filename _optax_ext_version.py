"""The version of all three packages. It lies outside them, since none may load another for it."""

__version__ = "0.1.0"
