"""Check a scanned NNX Llama against transformers' own, on SmolLM2-135M's weights.

It downloads the model. With --rope-theta the port gets a wrong base for its rotary positions.
"""

import copy
import resource
import sys
import time

from _cli import Parser, fail, reading_input

try:
    import torch
    import transformers
    from _llama import Llama
    from flax import nnx

    from parity_tests import compare_models
except ModuleNotFoundError as error:
    fail(f"needs {error.name}: pip install 'optax-ext[hub]'")

TEXT = (
    "A port is right when the loss and every gradient agree with the original, on the same batch."
)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--rope-theta", type=float, help="the port's base, if not the model's")
    args = parser.parse_args()
    with reading_input():
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        tokens = transformers.AutoTokenizer.from_pretrained(args.model)([TEXT], return_tensors="np")
        config = copy.deepcopy(model.config)
        if args.rope_theta:
            config.rope_parameters["rope_theta"] = args.rope_theta
        port = nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0)))  # It gets PyTorch's weights.

    start = time.process_time()
    report = compare_models(
        model,
        port,
        [tokens["input_ids"]],
        torch_loss=lambda model, tokens: model(tokens, labels=tokens).loss,
        jax_loss=lambda model, tokens: model.loss(tokens),
        stack={"layers": 0},
        progress=lambda work: print(
            f"{time.process_time() - start:4.0f} s  {work}", file=sys.stderr
        ),
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(
        f"{report}\n{time.process_time() - start:.0f} CPU seconds, {peak / 1e9:.1f} GB at the peak"
    )
    sys.exit(0 if report.ok else 1)


if __name__ == "__main__":
    main()
