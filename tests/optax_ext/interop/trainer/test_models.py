"""Models that loading changes, that are saved under other names, or that have idle layers."""

import numpy as np
import pytest
import torch

from optax_ext import interop

from .trainers import (
    SIZES,
    TOKENS,
    Recorder,
    arguments,
    assert_same,
    error,
    trained,
    transformers,
)

pytestmark = pytest.mark.slow
SEQ2SEQ = dict(vocab_size=23, d_model=8, pad_token_id=0, decoder_start_token_id=1)
LAYERS = dict(bos_token_id=1, eos_token_id=2) | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in dict(layers=1, attention_heads=2, ffn_dim=8).items()
}
TEXT = [{"input_ids": row, "labels": row} for row in TOKENS]
SOUND = [{"input_features": torch.ones(4, 16) * row[0] / 9, "labels": row} for row in TOKENS]


def t5(is_tied=True):
    config = transformers.T5Config(**SEQ2SEQ, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config)
    if not is_tied:  # As Flan-T5 was published.
        model.lm_head.weight = torch.nn.Parameter(torch.randn(23, 8))
    return model


def whisper():
    sizes = dict(num_mel_bins=4, max_source_positions=8, max_target_positions=16)
    config = transformers.WhisperConfig(**SEQ2SEQ, **LAYERS, **sizes)
    return transformers.WhisperForConditionalGeneration(config)


def marian():
    config = transformers.MarianConfig(**SEQ2SEQ, **LAYERS, max_position_embeddings=16)
    return transformers.MarianMTModel(config)


def one_step(model, data, folder, is_loaded):
    if is_loaded:
        model.save_pretrained(folder / "base")
        model = type(model).from_pretrained(folder / "base")
    trainer = transformers.Trainer(model, arguments(folder, max_steps=1), train_dataset=data)
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    ("make", "data", "is_loaded"),
    [
        pytest.param(t5, TEXT, True, id="T5"),
        pytest.param(lambda: t5(is_tied=False), TEXT, True, id="Flan-T5"),
        pytest.param(whisper, SOUND, True, id="Whisper, loaded"),
        pytest.param(whisper, SOUND, False, id="Whisper, new"),
        pytest.param(marian, TEXT, False, id="Marian"),
    ],
)
def test_the_model_is_built_as_the_runs_was(make, data, is_loaded, tmp_path):
    trainer = one_step(make(), data, tmp_path, is_loaded)
    run = interop.from_trainer(tmp_path / "checkpoint-1", trial=False)
    assert_same(run, interop.from_trainer(trainer, trial=False))


def test_a_table_that_was_trained_and_not_saved(tmp_path):
    trainer = one_step(marian(), TEXT, tmp_path, is_loaded=True)
    table = trainer.model.model.encoder.embed_positions.weight
    assert trainer.optimizer.state[table]["exp_avg"].any()
    with pytest.raises(ValueError, match=r"embed_positions\.weight, which .* the live Trainer"):
        interop.from_trainer(tmp_path / "checkpoint-1")
    assert interop.from_trainer(trainer, trial=False).step == 1


def mixtral(seed=0, **options):
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(**SIZES, num_local_experts=3, **options)
    return transformers.MixtralForCausalLM(config)


def test_experts_survive_the_way_back_into_a_new_trainer(tmp_path):
    stayed = trained(mixtral(), arguments(tmp_path))
    run = interop.from_trainer(tmp_path / "checkpoint-4")
    trainer = Recorder(mixtral(seed=1), stayed.args)
    interop.to_trainer(run.params, run.opt_state, trainer, tmp_path / "back", tx=run.tx)
    assert_same(interop.from_trainer(tmp_path / "back"), run)

    trainer = Recorder(mixtral(seed=2), stayed.args)
    trainer.train(resume_from_checkpoint=str(tmp_path / "back"))
    assert trainer.losses == pytest.approx({k: stayed.losses[k] for k in range(4, 8)}, rel=1e-6)


def test_the_trainer_sums_a_routers_loss_over_the_batches_as_the_docs_say(tmp_path):
    options = dict(output_router_logits=True, router_aux_loss_coef=0.5)
    trainer, model = (
        trained(mixtral(**options), arguments(tmp_path, max_steps=1)),
        mixtral(**options),
    )
    outputs = [model(x, labels=x) for x in map(torch.tensor, trainer.batches[0])]
    routers = [0.5 * x.aux_loss.item() for x in outputs]
    tokens = np.mean([x.loss.item() for x in outputs]) - np.mean(routers)
    assert trainer.losses[0] == pytest.approx(tokens + np.sum(routers), rel=1e-5)
    assert trainer.losses[0] - (tokens + np.mean(routers)) > 0.1


@pytest.mark.usefixtures("x64")
def test_llavas_last_vision_layer_which_has_no_gradient_stays_as_it_is(tmp_path):
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=4, patch_size=4),
        text_config=transformers.LlamaConfig(**SIZES | dict(vocab_size=24, num_hidden_layers=1)),
        image_token_index=23,
    )
    rows = torch.cat([torch.full((28, 1), 23), TOKENS], 1)
    images = torch.randn(28, 3, 4, 4, dtype=torch.float64)
    data = [dict(input_ids=x, labels=x, pixel_values=y) for x, y in zip(rows, images, strict=True)]
    model = transformers.LlavaForConditionalGeneration(config).double()
    trainer = trained(model, arguments(tmp_path, adam_epsilon=1e-4), train_dataset=data)
    assert len(trainer.optimizer.state) < len(list(model.parameters()))
    assert error(interop.from_trainer(tmp_path / "checkpoint-4"), trainer, 4) < 1e-9
