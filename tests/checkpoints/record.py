"""Write a release's missing pickles: `python -m tests.checkpoints.record COMMIT`.

That commit's code writes them, never the working tree's, so recording again cannot hide a break.
"""

import subprocess
import sys
import tempfile
from functools import partial

import jax


def record(commit):
    archive = subprocess.run(["git", "archive", commit], capture_output=True, check=True).stdout
    with tempfile.TemporaryDirectory() as release, jax.enable_x64(True):
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        sys.path.insert(0, release)
        from tests.checkpoints import pickled_states as states

        assert all(sys.modules[x].__file__.startswith(release) for x in ("optax_ext", "torch_ref"))
        files = {
            states.path(commit, x): partial(states.contents, x) for x in states.RELEASES[commit]
        }
        if states.HALF_RUN.parent.name == commit:
            files[states.HALF_RUN] = states.half_run
        for path, contents in files.items():
            if not path.exists():
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(contents())
                print(f"Wrote {path}")


if __name__ == "__main__":
    record(*sys.argv[1:])
