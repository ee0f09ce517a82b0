"""What a parameter's dotted name says of its role."""

import re
from collections.abc import Mapping

_EMBEDDING = re.compile(r"embed|(^|_)(emb|wte|wpe)(_|$)", re.IGNORECASE)
_GAIN = re.compile(r"(^|_)(bias|scale|gamma|beta)(_|$)|norm", re.IGNORECASE)
_HEAD = re.compile(
    r"((?!multi)\w*head|classifier|logits\w*|readout|unembed\w*|embed_out)(_\d+)?", re.IGNORECASE
)
# Hidden layers have these names too, so the shapes must agree.
_OFTEN_HEAD = re.compile(r"^(output(_layer)?|score|qa_outputs|fc(_out)?|to_logits|final_layer)$")
_FUSED_OR_ROUTER = re.compile(
    r"qkv|key_value|gate_up|router|^(gate|dense_[ih])$|^weight_[ih]h", re.IGNORECASE
)
_ATTENTION = re.compile(
    r"\b(query|key|value)\.|(attn|attention)\w*\.(\w*(proj|qkv|attn)\w*|out|w?[qkvo])\b",
    re.IGNORECASE,
)


def last_names(path: str) -> tuple[str, str]:
    """The names of a parameter's layer and of itself, without any number of a layer in a list."""
    *_, layer, name = "", "", *(part for part in path.split(".") if not part.isdigit())
    return layer, name


def in_any_block(path: str) -> str:
    """The path without the numbers of the blocks around its layer."""
    *blocks, layer, name = "", "", *re.sub(r"(\.\d+)+$", "", path).split(".")
    return ".".join([*(re.sub(r"\d+", "", block) for block in blocks), layer, name])


def is_head(path: str) -> bool:
    return any(map(_HEAD.fullmatch, path.split("."))) and not is_in_attention(path)


def is_embedding(path: str) -> bool:
    return _is_named(_EMBEDDING, path) or "patchemb" in path.lower().replace("_", "")


def is_gain(path: str, known: Mapping[str, str | None]) -> bool:
    return not known.get(path) and _is_named(_GAIN, path)


def _is_named(pattern: re.Pattern[str], path: str) -> bool:
    return any(map(pattern.search, last_names(path)))


def is_often_head(path: str) -> bool:
    return _is_named(_OFTEN_HEAD, path)


def is_fused_or_router(path: str) -> bool:
    return _is_named(_FUSED_OR_ROUTER, path)


def is_in_attention(path: str) -> bool:
    return bool(_ATTENTION.search(path))
