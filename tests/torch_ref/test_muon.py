"""How Muon divides a model, and what it does where muon-optimizer fails."""

import muon as source
import pytest
import torch
from torch import nn

import torch_ref
from tests.torch_ref.problem import assert_same_path, bowl, make_params, train


def block():
    attention, up = nn.MultiheadAttention(4, 2), nn.ConvTranspose1d(4, 6, 3)
    return nn.ModuleDict({"mix": attention, "up": up, "norm": nn.LayerNorm((3, 4))})


def test_a_model_is_divided_by_its_layers_classes():
    model = nn.ModuleDict({"last": nn.Linear(4, 9), "table": nn.Embedding(9, 4)})
    model["blocks"], model.last.weight = nn.Sequential(block(), block()), model.table.weight
    layouts = {"mix.in_proj_weight": "oi", "mix.out_proj.weight": "oi", "up.weight": "ioi"}
    wanted = {f"blocks.{k}.{name}": x for k in "01" for name, x in layouts.items()}
    assert {k: x for k, x in torch_ref.muon_layouts(model).items() if x != "adamw"} == wanted

    model.blocks[1].up.requires_grad_(False)
    optimizer = torch_ref.Muon(model, lr=0.1, layouts={"*.0.mix.*": "adamw"})
    found = [(x["layout"], x["lr"], len(x["params"])) for x in optimizer.param_groups]
    assert found == [("ioi", 0.1, 1), ("oi", 0.1, 2), ("adamw", 0.0015, 13)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [("GPT2", "io"), *((x, "oi") for x in ("Llama", "GPTNeoX", "Mixtral", "Qwen3Moe"))],
)
def test_a_language_model_from_transformers(name, layout):
    import transformers

    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    config = getattr(transformers, f"{name}Config")(**sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    wanted = {
        key: layout.rjust(x.ndim, "b") if x.ndim > 1 and ".0." in key else "adamw"
        for key, x in model.named_parameters()
    }
    assert torch_ref.muon_layouts(model) == wanted


def test_a_tied_head_needs_no_question_and_a_frozen_layer_hides_no_head():
    layers = {"table": nn.Embedding(9, 4), "mix": nn.Linear(4, 4), "last": nn.Linear(4, 9)}
    model = nn.ModuleDict(layers)
    model.last.weight = model.table.weight
    assert torch_ref.muon_layouts(model)["mix.weight"] == "oi"
    model.requires_grad_(False)["actor"] = nn.Linear(4, 6)
    with pytest.raises(ValueError, match=r"'actor\.weight': 'adamw'"):
        torch_ref.muon_layouts(model)


def test_muon_refuses_to_guess():
    model = nn.Sequential(nn.Conv1d(4, 4, 2), nn.Linear(4, 2))
    with pytest.raises(ValueError, match=r"'1\.weight': 'adamw',  # \(2, 4\)"):
        torch_ref.Muon(model)
    with pytest.raises(ValueError, match=r"Pass the model itself.*In parity_tests\.compare"):
        torch_ref.Muon(model.parameters())
    with pytest.raises(ValueError, match="without a model, layouts must be"):
        torch_ref.Muon(model.parameters(), layouts={"1.weight": "adamw"})
    optimizer = torch_ref.Muon([{"params": model[1].parameters(), "use_muon": False}])
    with pytest.raises(ValueError, match=r"shape \(4, 4, 2\)\. Give its group a layout"):
        optimizer.add_param_group({"params": model[0].parameters(), "use_muon": True})
    assert len(optimizer.param_groups) == 1


def test_muon_takes_a_convolution_for_the_matrix_of_its_filters():
    def end(kind, shape):
        return train(kind([{"params": make_params(shapes=[shape]), "use_muon": True}]), [0])[0]

    found, wanted = (end(torch_ref.Muon, shape) for shape in [(8, 1, 2, 2), (8, 4)])
    assert_same_path([found.flatten(1)], [wanted], make_params(shapes=[(8, 4)]))
    (param,) = make_params(shapes=[(8, 1, 2, 2)])
    param.grad = bowl(param, 0)
    with pytest.raises(RuntimeError, match="must match the size"):
        source.SingleDeviceMuon([param]).step()
