"""Reading the arrays of format 1: an Orbax checkpoint, which is Zarr arrays in an OCDBT database.

TensorStore reads it directly. Orbax would go on reading after a failure, and log each error.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from ._pieces import empty_shards, on_devices
from ._store import Store, brief, tensorstore


def read(
    store: Store, index: Mapping[str, Any], targets: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    if store.local:  # A bucket holds a file whole or not at all.
        _check_sizes(store.local / index["arrays"], index["sizes"])
    folder, ts = f"{store.path}/{index['arrays']}", tensorstore()
    base, arrays = (store.files / f"{index['arrays']}/").spec().to_json(), {}
    context = ts.Context({"cache_pool": {"total_bytes_limit": 2**24}})  # For the database's tree.
    try:
        for key, target in targets.items():
            database = {"driver": "ocdbt", "base": base, "path": f"{key}/"}
            spec = {"driver": "zarr", "kvstore": database, "fill_missing_data_reads": False}
            options = dict(dtype=target.dtype, shape=target.shape, context=context)
            array, shards = ts.open(spec, read=True, **options).result(), empty_shards(target)
            for box, shard in shards.items():
                shard[...] = array[tuple(slice(*x) for x in box)].read().result()
            arrays[key] = on_devices(target, shards)
    except ValueError as error:
        raise ValueError(f"the arrays in {folder} cannot be read: {brief(error)}") from None
    return arrays


def _check_sizes(folder: Path, sizes: Mapping[str, int]) -> None:
    """Format 1 has these in place of checksums."""
    for name, size in sizes.items():
        if not (file := folder / name).is_file():
            raise FileNotFoundError(f"{file} is missing")
        if (found := file.stat().st_size) != size:
            raise ValueError(f"{file} has {found} bytes, but was saved with {size}")
