"""What the tests of `from_trainer` run in processes of their own."""

import ctypes
import gc
import json
import re
import sys
import threading
from pathlib import Path

import jax
import torch

from optax_ext import interop

from .trainers import arguments, assert_same, digest, llama, trained


def train(folder):
    trained(llama().double(), arguments(folder, ddp_backend="gloo"))
    torch.distributed.destroy_process_group()


def allocated():
    """Resident bytes but for the pages of mapped files, which the system may drop at any time."""
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", status)[1])


def measure(folder):
    first = interop.from_trainer(folder)  # It imports and compiles, and is kept to the end.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    samples, done = [allocated()], threading.Event()

    def watch():
        while not done.wait(0.001):
            samples.append(allocated())

    threading.Thread(target=watch, daemon=True).start()
    run = interop.from_trainer(folder)
    done.set()
    assert_same(run, first)
    sizes = [x.nbytes for x in jax.tree.leaves((run.params, run.opt_state))]
    print(json.dumps([max(samples) - samples[0], sum(sizes), max(sizes)]))


def attempt(*folders):
    def outcome(folder, check_version):
        try:
            return digest(interop.from_trainer(folder, check_version=check_version))
        except ValueError as error:
            return str(error)

    print(json.dumps([[outcome(x, True), outcome(x, False)] for x in folders]))


if __name__ == "__main__":
    {"train": train, "measure": measure, "attempt": attempt}[sys.argv[1]](*sys.argv[2:])
