"""The model checker on other people's ports, each through its own converter."""
