"""Record SmolLM2-135M, or check the examples' Llama against that file with PyTorch unloaded.

    python -m benchmarks.recorded_smollm record out/smollm.safetensors
    python -m benchmarks.recorded_smollm check out/smollm.safetensors

It downloads the model, and prints the CPU time and the peak memory. It is for Linux.
"""

import argparse
import json
import resource
import runpy
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from parity_tests import compare_recording, record_model

_NAME = "HuggingFaceTB/SmolLM2-135M"
_TEXT = "A port is right when the loss and every gradient agree with the original, on one batch."


def _progress(work: str) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{time.process_time():4.0f} CPU seconds, {peak / 1e9:.2f} GB at the peak: {work}")


def record(path: Path) -> None:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(_NAME, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(_NAME)([_TEXT], return_tensors="np")
    record_model(
        path,
        model,
        [tokens["input_ids"]],
        torch_loss=lambda model, tokens: model(tokens, labels=tokens).loss,
        progress=_progress,
    )
    path.with_suffix(".json").write_text(model.config.to_json_string(use_diff=False))
    _progress(f"wrote {path.stat().st_size / 1e6:.1f} MB")


def check(path: Path) -> None:
    from flax import nnx

    settings = json.loads(path.with_suffix(".json").read_text())
    config = SimpleNamespace(**settings, to_dict=settings.copy)
    llama = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "_llama.py"))["Llama"]
    report = compare_recording(
        path,
        nnx.eval_shape(lambda: llama(config, nnx.Rngs(0))),
        jax_loss=lambda model, tokens: model.loss(tokens),
        stack={"layers": 0},
        progress=_progress,
    )
    print(report)
    _progress(f"done, {'with' if 'torch' in sys.modules else 'without'} PyTorch")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("record", "check"))
    parser.add_argument("path", type=Path)
    args = parser.parse_args()
    (record if args.step == "record" else check)(args.path)
