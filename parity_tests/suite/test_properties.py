"""The pairs agree on shapes and hyperparameters that nobody chose."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parity_tests import Case
from parity_tests.pairs._common import matrices
from parity_tests.suite.ours import PAIRS, assert_agrees
from torch_ref._schedules import XADAM_SCHEDULES


def powers_of_ten(low, high):
    return st.floats(low, high).map(lambda exponent: 10**exponent)


FLAG, BETA = st.booleans(), st.sampled_from([0.0, 0.5]) | st.floats(0.6, 0.999)
RATE, EPS, DECAY = powers_of_ten(-3, -1), powers_of_ten(-12, -3), st.floats(0, 0.5)
SHAPE = st.lists(st.integers(1, 5), max_size=4).map(tuple)
LEAVES = st.fixed_dictionaries({"plain": SHAPE}, optional={"zero": SHAPE, "tiny": SHAPE})

COMMON = dict(learning_rate=RATE, weight_decay=DECAY, ramp_steps=st.integers(0, 5))
MASKED = dict(COMMON, weight_decay_mask=st.sampled_from([None, matrices]))
BETAS = dict(b1=BETA, b2=BETA)
SOPHIA = dict(
    MASKED, **BETAS, rho=powers_of_ten(-2, 1), batch_size=st.integers(1, 999), maximize=FLAG
)
SHARE = st.floats(0.1, 0.99)
SCHEDULE_FREE = dict(
    MASKED, warmup_steps=st.integers(0, 30), r=st.floats(0, 2), weight_lr_power=st.floats(0, 3)
)
OPTIONS = {
    "schedule_free_adamw": dict(SCHEDULE_FREE, b1=SHARE, b2=BETA, eps=EPS),
    "schedule_free_sgd": dict(SCHEDULE_FREE, momentum=SHARE),
    "lion": dict(MASKED, **BETAS, maximize=FLAG),
    "muon": dict(
        MASKED,
        **BETAS,
        layouts=st.sampled_from(["oi...", "i...o", "b...io"]),
        ns_dtype=st.just("float32"),
        momentum=BETA,
        adjust_lr_fn=st.sampled_from(["original", "match_rms_adamw", "spectral_unclamped", None]),
        ns_coefficients=st.sampled_from(["original", "quintic", "polar_express", (1.5, -0.5, 0)]),
        ns_steps=st.integers(0, 6),
        ns_eps=EPS,
        safety_factor=st.floats(1, 1.1),
        normuon_beta=st.none() | BETA,
        adam_lr_scale=st.none() | st.floats(0.1, 2),
        eps=EPS,
        **dict.fromkeys(["nesterov", "clamp_norm", "equal_rows", "exact_norm"], FLAG),
        **dict.fromkeys(["cautious_decay", "adjust_decay"], FLAG),
    ),
    "sophia": SOPHIA,
    "sophia_g": SOPHIA,
    "prodigy": dict(
        MASKED,
        **BETAS,
        learning_rate=st.floats(0.1, 1),
        b3=st.none() | BETA,
        eps=EPS,
        decouple=FLAG,
        use_bias_correction=FLAG,
        safeguard_warmup=FLAG,
        d0=powers_of_ten(-4, -2),
        d_coef=st.floats(0.3, 2),
        growth_rate=st.floats(1, 3) | st.just(float("inf")),
        slice_p=st.integers(1, 7),
    ),
    "adafactor_bv": dict(
        MASKED,
        min_dim_size_to_factor=st.integers(1, 4),
        decay_rate=st.floats(0.1, 1),
        decay_offset=st.integers(0, 9),
        beta2_cap=BETA,
        momentum=st.none() | BETA,
        momentum_dtype=st.just("float64"),
        eps=st.none() | EPS,
        clipping_threshold=st.none() | st.floats(0.1, 2),
        unscaled_wd=FLAG,
        caution=FLAG,
        legacy=FLAG,
    ),
    "xadam": dict(
        MASKED,
        ramp_steps=st.just(0),
        b1=BETA,
        b2=st.floats(0.8, 0.999),
        eps=EPS,
        max_grad_norm=st.just(-1) | st.floats(0.01, 3),
        with_radam=FLAG,
        radam_th=st.floats(4, 7),
        opt_type=st.sampled_from(["adam", "admax"]),
        schedule=st.sampled_from(XADAM_SCHEDULES),
        total_steps=st.integers(10, 40),
        warmup=st.integers(0, 50).map(lambda percent: percent / 100),
        ends=st.floats(0, 1),
    ),
    "adamw_scale": dict(
        COMMON, **BETAS, eps=EPS, amsgrad=FLAG, maximize=FLAG, scale_lr=FLAG, compound=FLAG
    ),
    "soap": dict(
        MASKED,
        b1=BETA,
        b2=st.floats(0.8, 0.999),  # With a shorter memory, rounding chooses part of a basis.
        eps=powers_of_ten(-8, -3),
        precondition_frequency=st.integers(5, 12),
        max_precond_dim=st.integers(1, 5),
        data_format=st.sampled_from(["channels_first", "channels_last"]),
        **dict.fromkeys(["merge_dims", "precondition_1d", "normalize_grads", "correct_bias"], FLAG),
    ),
    "sam": dict(
        learning_rate=RATE,
        rho=st.floats(0, 2),
        adaptive=FLAG,
        mask=st.sampled_from([None, matrices]),
    ),
    "config": dict(
        optimizer=st.sampled_from(["adamw", "adamw_scale", "lion", "prodigy", "xadam"]),
        learning_rate=RATE.map(str),
        beta1=st.none() | BETA,
        beta2=st.none() | BETA,
        eps=st.none() | EPS,
        weight_decay=st.none() | DECAY,
        max_grad_norm=st.none() | st.floats(0.1, 10),
        lr_scheduler=st.sampled_from(["cosine", "linear", "polynomial", "constant"]),
        warmup_steps=st.integers(0, 9),
        total_steps=st.integers(10, 40),
        lr_scheduler_kwargs=st.fixed_dictionaries({"eta_min": EPS, "power": st.floats(0, 3)}),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("search", ["wide"], indirect=True)
@pytest.mark.parametrize("name", PAIRS)
def test_no_mismatch_is_found(name, search):
    @search
    @given(st.fixed_dictionaries(OPTIONS[name]), LEAVES, st.integers(0, 99))
    def check(options, leaves, problem):
        if options.get("optimizer") == "lion":  # A config refuses an eps for it.
            options["eps"] = None
        assert_agrees(PAIRS[name], Case("drawn", options), leaves=leaves, seed=problem, steps=25)

    check()
