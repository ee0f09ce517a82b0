"""XLA's GPU and TPU compilers: finding them, and describing devices that are not here.

The GPU's is installed in a folder of its own. In the main environment, every import of JAX would
probe for hardware. The TPU's, libtpu, is used only if it is already there.
"""

import os
import platform
import subprocess
import sys
import tempfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import jax
from jax.experimental import topologies

ROOT = Path(__file__).resolve().parents[2]
NAMES = {"cuda": "H100", "tpu": "TPU v5e"}
OPTIONS: dict[str, dict[str, str | bool | int]] = {
    "tpu": {},
    "cuda": {"xla_gpu_autotune_level": 0},  # Autotuning runs kernels.
}

_TPU_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",  # Without it, libtpu may query a cloud metadata server.
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 8 }
runtime_version { major: 12 minor: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  threads_per_block_limit: 1024
  threads_per_warp: 32
  threads_per_core_limit: 2048
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  core_count: 132
  fpus_per_core: 128
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  clock_rate_ghz: 1.98
  device_memory_size: 84825604096
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
}
"""


def _host() -> tuple[str, str]:
    return sys.platform, platform.machine()


def locate(target: str) -> Path:
    """The folder from which one compiler is imported."""
    if target == "cuda":
        return install_cuda()
    spec = find_spec("libtpu")
    if spec is None or spec.origin is None:
        raise SystemExit(
            "Compiling for a TPU needs the package libtpu, which is not installed. Put the version "
            "that jax[tpu] names on PYTHONPATH, or leave out --targets tpu."
        )
    return Path(spec.origin).parents[1]


def install_cuda(home: Path = ROOT / ".accelerators") -> Path:
    """The folder of the GPU compiler. It gets its name only once pip has finished."""
    jaxlib = metadata.version("jaxlib")
    packages = [f"jax-cuda12-pjrt=={jaxlib}", f"jax-cuda12-plugin=={jaxlib}"]
    packages.append("nvidia-cuda-nvcc-cu12")
    folder = home / f"jax-cuda12-pjrt-{jaxlib}"
    if folder.is_dir():
        return folder
    if (found := _host()) != ("linux", "x86_64"):
        raise SystemExit(f"The GPU compiler needs Linux on x86-64, not {' '.join(found)}")
    print(f"Installing {' '.join(packages)} into {folder} (once, about 600 MB)", flush=True)
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="partial-", dir=home) as scratch:
        partial = Path(scratch, "packages")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        if subprocess.run([*pip, "--no-deps", "--target", str(partial), *packages]).returncode:
            raise SystemExit(f"pip could not install {' '.join(packages)}")
        partial.rename(folder)
    return folder


def environment(target: str, folder: Path) -> dict[str, str]:
    """The environment of a process that uses one compiler. JAX reads it on import."""
    common = {
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]),
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_FLAGS": "",
    }
    if target == "cuda":
        common["XLA_FLAGS"] = f'--xla_gpu_cuda_data_dir="{folder / "nvidia" / "cuda_nvcc"}"'
    return {**os.environ, **common, **_TPU_ENVIRONMENT}


def devices(target: str) -> list[jax.Device]:
    """Four TPU chips or one H100, which programs can be compiled for but not run on."""
    if any(os.environ.get(name) != value for name, value in _TPU_ENVIRONMENT.items()):
        raise SystemExit("The compilers need their environment: python -m benchmarks.accelerators")
    if target == "tpu":
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices
    return topologies.get_topology_desc(
        "h100", "cuda", topology="1x1x1", target_config=_H100
    ).devices
