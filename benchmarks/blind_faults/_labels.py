"""Each fault's module and cause. They are model-labelled, and were recorded before any run.

A fault in a repeated block is in every block, and is labelled by the first.
"""

from typing import NamedTuple


class Fault(NamedTuple):
    model: str
    module: str
    cause: str


# For each model and PyTorch module, the faults that it holds and their true causes.
_LABELS = {
    "decoder": {
        "": {"embed_unscaled": "The embeddings are not multiplied by sqrt(width)."},
        "blocks.0": {"residual_normed": "The MLP's residual adds the normed input, not the raw."},
        "blocks.0.norm1": {"rms_eps": "RMSNorm has Flax's default epsilon 1e-6, not 1e-5."},
        "blocks.0.attn.rope": {
            "rope_interleaved": "Rotary pairs are adjacent features, not the two halves.",
            "rope_base": "The rotary base is 10000, not 500000.",
        },
        "blocks.0.attn": {
            "kv_tiled": "Key and value heads are tiled, not repeated in place.",
            "scale_by_width": "Scores are divided by sqrt(width), not sqrt(head size).",
            "window_off_by_one": "The sliding window sees one token too many (<= for <).",
            "heads_not_transposed": "Heads are merged by a reshape without the transpose.",
        },
        "head": {"tied_head_detached": "No gradient reaches the tied embedding from the head."},
        "loss": {
            "labels_unshifted": "Labels are not shifted by one position.",
            "mean_over_padding": "The loss is divided by all positions, not the unpadded ones.",
            "mean_of_means": "The loss is averaged per sequence and then over the batch.",
        },
    },
    "experts": {
        "blocks.0.moe.router": {
            "topk_not_renormalised": "The top-k weights are not divided by their sum.",
            "router_sigmoid": "The router's scores are a sigmoid, not a softmax.",
            "router_softmax_axis": "The router's softmax is over tokens, not experts.",
            "topk_ascending": "An ascending argsort picks the k worst experts, not the best.",
            "bias_in_weights": "The selection bias also enters the combining weights.",
            "route_scale_missing": "The weights are not multiplied by the routing scale 2.5.",
            "renorm_detached": "The sum that renormalises the top-k weights has no gradient.",
            "balance_top1": "The balance loss counts only each token's first choice.",
            "balance_padding": "The balance loss averages over padding tokens too.",
            "balance_detached": "The balance loss's mean probabilities have no gradient.",
        },
        "blocks.0.moe": {
            "capacity_floor": "The experts' capacity is rounded down, not up.",
            "capacity_order": "Slots are filled token by token, not first choices first.",
            "padding_routed": "Padding tokens are routed, and use up the experts' capacity.",
            "weight_on_input": "The routing weight multiplies the expert's input, not its output.",
            "scatter_set": "Experts' outputs overwrite each other (.at.set for .at.add).",
            "shared_ungated": "The shared expert's gate lacks its sigmoid.",
        },
        "blocks.0.moe.experts.0": {
            "expert_branches_swapped": "SiLU is applied to the up branch, not the gate branch.",
            "expert_gelu": "The routed experts use GELU, not SiLU.",
        },
        "loss": {
            "z_loss_unsquared": "The router's z-loss does not square the logsumexp.",
            "balance_summed": "The layers' balance losses are summed, not averaged.",
        },
    },
    "vit": {
        "": {
            "cls_appended": "The class token is put after the patches, not before.",
            "pool_includes_cls": "The mean over patches includes the class token.",
        },
        "patches": {"patch_order": "Patches are flattened by columns, not by rows."},
        "block": {
            "post_norm": "The first norm follows the residual sum rather than preceding attention.",
            "layer_scale_missing": "The MLP's branch is not multiplied by its layer scale.",
        },
        "block.attn": {
            "qkv_per_head": "The fused QKV is split as (heads, 3, size), not (3, heads, size).",
            "softmax_over_queries": "Attention's softmax is over queries, not keys.",
            "relative_sign": "The relative bias is indexed by key - query, not query - key.",
        },
        "block.mlp": {"gelu_tanh": "GELU is JAX's default tanh approximation, not the exact one."},
        "block.norm2": {"norm_unbiased": "LayerNorm uses the unbiased variance (ddof=1)."},
        "loss": {
            "smoothing_missing": "Label smoothing of 0.1 is left out.",
            "class_weight_mean": "The weighted loss is divided by the batch, not the weights' sum.",
            "double_softmax": "Probabilities are passed to a cross-entropy that expects logits.",
            "teacher_not_detached": "The distillation target is not detached.",
        },
    },
    "unet": {
        "": {"skip_order": "The skip and the upsampled map are concatenated in reverse order."},
        "stem": {"zero_padding": "The convolution pads with zeros, not by reflection."},
        "bn": {
            "bn_momentum": "BatchNorm is given PyTorch's momentum 0.1, where Flax needs 0.9.",
            "bn_eval": "BatchNorm uses its running statistics in training.",
        },
        "act": {"leaky_slope": "Leaky ReLU has the default slope 0.01, not 0.2."},
        "down": {"same_padding": "The strided convolution pads SAME (0, 1), not (1, 1)."},
        "gn": {"group_size": "GroupNorm has groups of size 2, not 2 groups."},
        "pool": {"pool_counts_padding": "Average pooling counts the padding in its divisor."},
        "mid": {"dilation_missing": "The convolution has dilation 1, not 2."},
        "resize": {"half_pixel": "Bilinear resizing uses half-pixel centres, not align_corners."},
        "up": {"transpose_padding": "The transposed convolution pads (2, 1), not (1, 2)."},
        "loss": {
            "dice_over_batch": "Dice is computed over the whole batch, not for each image.",
            "l2_halved": "optax.l2_loss is half of PyTorch's squared error.",
        },
    },
}
FAULTS = {
    name: Fault(model, module, cause)
    for model, modules in _LABELS.items()
    for module, causes in modules.items()
    for name, cause in causes.items()
}
