"""The examples' NNX Llama against transformers' own."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx

from optax_ext import interop

pytestmark = pytest.mark.slow
SIZES = dict(vocab_size=23, hidden_size=16, intermediate_size=24, num_hidden_layers=2)
SIZES |= dict(num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3)
TOKENS = np.random.default_rng(0).integers(23, size=(3, 9))
UNUSUAL = dict(attention_bias=True, mlp_bias=True, head_dim=6, pad_token_id=int(TOKENS[0, 2]))


def config(**options):
    return pytest.importorskip("transformers").LlamaConfig(**SIZES, **options)


@pytest.mark.parametrize("options", [dict(tie_word_embeddings=True), UNUSUAL])
def test_the_loss_and_its_gradients_are_those_of_transformers(example, options):
    torch.manual_seed(0)
    model = pytest.importorskip("transformers").LlamaForCausalLM(config(**options))
    graph, like = nnx.split(example("_llama").Llama(model.config, nnx.Rngs(0), scan=False))

    def weights():
        return interop.to_optax(model, torch.optim.SGD(model.parameters()), like=like).params

    loss, grads = jax.jit(jax.value_and_grad(lambda p: nnx.merge(graph, p).loss(TOKENS)))(weights())
    theirs = model(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss
    theirs.backward()
    for param in model.parameters():
        param.data = param.grad
    assert float(loss) == pytest.approx(theirs.item(), abs=2e-6)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6), grads, weights())


@pytest.mark.usefixtures("x64")
def test_scanning_changes_nothing_in_float64(example):
    scanned, listed = (
        example("_llama").Llama(config(), nnx.Rngs(0), dtype=np.float64, scan=scan)(TOKENS)
        for scan in (True, False)
    )
    assert scanned.dtype == np.float64
    np.testing.assert_allclose(scanned, listed, rtol=0, atol=1e-13)


def test_a_config_that_it_does_not_follow_is_refused(example):
    with pytest.raises(ValueError, match="hidden_act must be 'silu', got 'gelu'"):
        example("_llama").Llama(config(hidden_act="gelu"), nnx.Rngs(0))
