"""Recording the ports of the tests, whose functions return the arguments of `compare_models`."""

from parity_tests import compare_recording, record_model

OF_JAX = ("jax_model", "jax_loss", "tx", "rename", "layouts", "stack", "ignore")


def record(path, arguments, **options):
    record_model(path, **{k: x for k, x in arguments.items() if k not in OF_JAX}, **options)
    return path


def of_jax(arguments):
    return {key: x for key, x in arguments.items() if key in OF_JAX}


def check(path, arguments):
    return compare_recording(path, **of_jax(arguments))
