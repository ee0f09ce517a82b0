"""XLA's TPU and GPU compilers: installing them, and describing devices that are not here.

They live in a folder of their own. In the main environment, every import of JAX would probe for
hardware.
"""

import os
import platform
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import jax
from jax.experimental import topologies

ROOT = Path(__file__).resolve().parents[2]
NAMES = {"tpu": "TPU v5e", "cuda": "H100"}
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


def requirements(target: str) -> list[str]:
    """The packages of one compiler, at the versions that the installed JAX names."""
    if target == "tpu":
        lines = metadata.requires("jax") or []
        return [next(line.split(";")[0] for line in lines if line.startswith("libtpu"))]
    version = metadata.version("jaxlib")
    return [f"jax-cuda12-pjrt=={version}", f"jax-cuda12-plugin=={version}", "nvidia-cuda-nvcc-cu12"]


def _host() -> tuple[str, str]:
    return sys.platform, platform.machine()


def install(target: str, home: Path = ROOT / ".accelerators") -> Path:
    """The folder of one compiler. It gets its name only once pip has finished."""
    packages = requirements(target)
    folder = home / re.sub(r"[^\w.]+", "-", packages[0]).strip(".-")
    if folder.is_dir():
        return folder
    if (found := _host()) != ("linux", "x86_64"):
        raise SystemExit(f"The accelerator compilers need Linux on x86-64, not {' '.join(found)}")
    print(f"Installing {' '.join(packages)} into {folder} (once, about 700 MB)", flush=True)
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
