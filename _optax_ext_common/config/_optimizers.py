"""The optimizers that a config can name, and the options that both frameworks give each."""

import re
from typing import Any

_TORCH_OPTIM = {
    "adamw": "beta1 beta2 eps amsgrad maximize",
    "adam": "beta1 beta2 eps amsgrad decoupled_weight_decay maximize",
    "sgd": "momentum dampening nesterov maximize",
    "adamax": "beta1 beta2 eps maximize",
    "nadam": "beta1 beta2 eps momentum_decay decoupled_weight_decay maximize",
    "radam": "beta1 beta2 eps decoupled_weight_decay maximize",
    "rmsprop": "alpha eps momentum centered maximize",
    "adagrad": "lr_decay initial_accumulator_value eps maximize",
    "adadelta": "rho eps maximize",
    "adafactor": "beta2_decay eps1 eps2 d maximize",
    "muon": "beta1 beta2 eps momentum nesterov ns_coefficients ns_steps adjust_lr_fn",
}
_OURS = {
    "adamw_scale": "beta1 beta2 eps amsgrad scale_lr compound maximize rounding",
    "lion": "beta1 beta2 maximize rounding",
    "sophia": "beta1 beta2 rho batch_size maximize rounding",
    "sophia_g": "beta1 beta2 rho batch_size maximize rounding",
    "sam_adamw": "beta1 beta2 eps amsgrad rho adaptive maximize",
    "prodigy": "beta1 beta2 beta3 eps decouple use_bias_correction safeguard_warmup d0 d_coef "
    "growth_rate slice_p rounding",
    "adafactor_bv": "min_dim_size_to_factor decay_rate decay_offset beta2_cap momentum "
    "momentum_dtype eps clipping_threshold unscaled_wd caution legacy rounding",
    "xadam": "beta1 beta2 eps max_grad_norm with_radam radam_th opt_type rounding",
}
OPTIONS = {name: {"weight_decay", *keys.split()} for name, keys in (_TORCH_OPTIM | _OURS).items()}
# These say how to compute a step, not which step. A framework that has no such option skips it.
IMPLEMENTATION = {
    *("foreach", "fused", "capturable", "differentiable", "fsdp_in_use", "rank"),
    *("state_dtype", "axis_name"),
}
# These change the steps, and one framework has them. The other refuses them.
FRAMEWORK_SPECIFIC = {"weight_decay_mask", "warmup", "t_total", "schedule", "lr_ends"}
# Other spellings, which are unambiguous only inside optimizer_kwargs.
OPTION_SPELLINGS = {
    "b1": "beta1",
    "b2": "beta2",
    "b3": "beta3",
    "e": "eps",
    "epsilon": "eps",
    "bs": "batch_size",
    "weightdecayrate": "weight_decay",
    "mask": "weight_decay_mask",
}
TRAINER_NAMES = ("adamw_torch", "adamw_torch_fused", "adamw_torch_8bit")
EIGHT_BIT_NAMES = ("adamw_torch_8bit", "torchao.optim.adamw8bit", "torchao.optim.adam8bit")
_OTHER_NAMES = {
    **{f"torch.optim.{name}": name for name in _TORCH_OPTIM},
    **dict.fromkeys((*TRAINER_NAMES, "torchao.optim.adamw8bit"), "adamw"),
    "torchao.optim.adam8bit": "adam",
}


def optimizer_name(written: Any) -> str:
    """Our name for what a config calls an optimizer."""
    name = _OTHER_NAMES.get(str(written), str(written))
    if name in OPTIONS:
        return name
    message = f"optimizer must be one of {', '.join(OPTIONS)}, got {written!r}"
    if name == "adamwscale":
        message += ", which is nanoT5's. Our adamw_scale is another algorithm"
    elif re.search(r"[48]bit|fp8", name):
        message += (
            ", whose low-bit state has no twin. The nearest is adamw_torch_8bit, or another "
            "optimizer with state_dtype: 8bit"
        )
    raise ValueError(message)
