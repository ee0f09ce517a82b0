"""`torch_ref` on CUDA tensors, against its own steps on the CPU."""

import io

import pytest
import torch

from tests.torch_ref.problem import (
    OPTIMIZERS,
    assert_equal,
    assert_same_path,
    make_params,
    pattern,
    train,
)


def params_on(*devices):
    """The usual parameters, dealt out to these devices in turn."""
    moved = (p.detach().to(devices[i % len(devices)]) for i, p in enumerate(make_params()))
    return list(map(torch.nn.Parameter, moved))


def bowl(param, step):
    return param.detach() - pattern(param.shape, step % 3 + 9).to(param)


def on_cpu(tensors):
    return [tensor.cpu() for tensor in tensors]


@pytest.mark.parametrize("devices", [["cuda"], ["cuda", "cpu"], ["cpu", "cuda"]], ids="+".join)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_steps_are_the_cpus_even_if_a_group_spans_two_devices(name, devices):
    expected = train(OPTIMIZERS[name](make_params()), range(8))
    found = train(OPTIMIZERS[name](params_on(*devices)), range(8), bowl)
    assert_same_path(on_cpu(found), expected, make_params())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("foreach", [False, True])
def test_half_precision_weights_are_rounded_as_on_the_cpu(dtype, foreach):
    def run(device):
        params = [torch.nn.Parameter(p.detach().to(dtype)) for p in params_on(device)]
        optimizer = OPTIMIZERS["lion"](params, lr=2**-13, weight_decay=0.0, foreach=foreach)
        end = on_cpu(train(optimizer, range(50), bowl))
        poisoned = train(optimizer, [0], lambda p, _: torch.full_like(p, torch.nan))
        assert all(param.isnan().all() for param in poisoned)
        return end

    assert_equal(run("cuda"), run("cpu"))


@pytest.mark.parametrize("loaded_on", ["cpu", "cuda"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_checkpoint_resumes_wherever_it_was_loaded(name, loaded_on):
    first, file = OPTIMIZERS[name](params_on("cuda")), io.BytesIO()
    second = OPTIMIZERS[name](list(map(torch.nn.Parameter, train(first, range(4), bowl))))
    torch.save(first.state_dict(), file)
    file.seek(0)
    second.load_state_dict(torch.load(file, map_location=loaded_on))
    assert_equal(train(second, range(4, 8), bowl), train(first, range(4, 8), bowl))


@pytest.mark.parametrize("name", ["sophia", "sophia_g", "adamw_scale", "adamw_scale_compound"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_captured_step_is_replayed_exactly(name, dtype):
    def run(*, captured):
        params = [torch.nn.Parameter(p.detach().to(dtype)) for p in params_on("cuda")]
        rate = torch.tensor(0.02, dtype=torch.float64, device="cuda")
        optimizer = OPTIMIZERS[name](params, lr=rate, capturable=True)
        train(optimizer, range(2), bowl)
        step = optimizer.step
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
            step = graph.replay
        for number in range(2, 8):
            for param in params:
                param.grad.copy_(bowl(param, number))
            rate.mul_(0.9)
            step()
        return params

    assert_equal(run(captured=True), run(captured=False))


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if not name.startswith("sam")])
def test_a_gradient_scaler_skips_a_step_that_overflowed(name):
    def run(losses):
        params = [torch.nn.Parameter(p.detach().float()) for p in params_on("cuda")]
        optimizer, scaler = OPTIMIZERS[name](params), torch.amp.GradScaler()
        for factor in losses:
            optimizer.zero_grad()
            scaler.scale(factor * sum(p.square().sum() for p in params)).backward()
            scaler.step(optimizer)
            scaler.update()
        return params

    assert_equal(run([1, torch.inf, 1]), run([1, 1]))
    assert not torch.equal(run([1, 1])[0], run([1])[0])
