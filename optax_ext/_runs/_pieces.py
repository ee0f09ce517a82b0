"""Arrays as files of raw bytes, each a *piece* of one array with a checksum of its own.

Only a few pieces are in memory at a time, however large an array is. A *box* says which part of an
array a piece or a shard is: `((0, 2), (4, 8))` is `array[0:2, 4:8]`.
"""

import hashlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from ._store import Store

Box = tuple[tuple[int, int], ...]
Records = Mapping[str, Sequence[Mapping[str, Any]]]  # For each array, its pieces in `run.json`.

_THREADS = 4
_SMALLEST, _LARGEST = 2**18, 2**26  # Bounds on the size in bytes at which an array is cut.


class Piece(NamedTuple):
    key: str
    file: str
    box: Box
    shard: jax.Array | np.ndarray
    within: Box  # Its place in the shard.


def cut(arrays: Mapping[str, Any]) -> list[Piece]:
    """Plan the pieces. Nothing is copied yet."""
    size = min(max(sum(x.nbytes for x in arrays.values()) // 512, _SMALLEST), _LARGEST)
    pieces = []
    for key, array in arrays.items():
        shards = {tuple((0, n) for n in array.shape): array}
        if isinstance(array, jax.Array):  # Replicas have one box, so one of them is kept.
            shards = {_box(x.index, array.shape): x.data for x in array.addressable_shards}
        numbers = itertools.count()
        for place, shard in shards.items():
            for within in _blocks(shard.shape, size // array.dtype.itemsize):
                box = tuple((a + at, b + at) for (a, b), (at, _) in zip(within, place, strict=True))
                pieces.append(Piece(key, f"{key}.{next(numbers)}", box, shard, within))
    return pieces


def write(store: Store, folder: str, pieces: Sequence[Piece]) -> Records:
    """Write the pieces, and read each back."""

    def written(piece: Piece) -> dict[str, Any]:
        data = _bytes(piece)
        write_checked(store, f"{folder}/{piece.file}", data)
        return {"file": piece.file, "box": piece.box, "sha256": hashlib.sha256(data).hexdigest()}

    records: dict[str, list[dict[str, Any]]] = {}
    for record, piece in zip(_in_threads(written, pieces), pieces, strict=True):
        records.setdefault(piece.key, []).append(record)
    return records


def write_checked(store: Store, name: str, data: bytes) -> None:
    store.write(name, data)
    if store.read(name)[0] != data:
        raise OSError(f"{store.path}/{name} does not read back as it was written")


def read(
    store: Store, index: Mapping[str, Any], targets: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    """A process reads only the pieces that its own devices have a part of."""

    def checked(record: Mapping[str, Any]) -> bytes:
        name = f"{index['arrays']}/{record['file']}"
        if (data := store.read(name)[0]) is None:
            raise FileNotFoundError(f"{store.path}/{name} is missing")
        if hashlib.sha256(data).hexdigest() != record["sha256"]:
            raise ValueError(f"{store.path}/{name} is damaged: its checksum is not the saved one")
        return data

    needed, records = {}, index["pieces"]
    for key, target in targets.items():
        boxes = _own_boxes(target)
        needed[key] = [x for x in records[key] if any(_overlap(x["box"], box) for box in boxes)]
    contents, arrays = _in_threads(checked, itertools.chain(*needed.values())), {}
    for key, target in targets.items():
        shards = empty_shards(target)
        for record in needed[key]:
            values = np.frombuffer(next(contents), target.dtype).reshape(_shape(record["box"]))
            for box, shard in shards.items():
                if _overlap(record["box"], box):
                    shard[_part(box, record["box"])] = values[_part(record["box"], box)]
        arrays[key] = on_devices(target, shards)
    return arrays


def empty_shards(target: jax.ShapeDtypeStruct) -> dict[Box, np.ndarray]:
    """They start at multiples of 64 bytes, so that JAX takes them on a CPU without a copy."""
    shards = {}
    for box in _own_boxes(target):
        size = math.prod(_shape(box)) * target.dtype.itemsize
        room = np.empty(size + 64, np.uint8)
        shards[box] = room[-room.ctypes.data % 64 :][:size].view(target.dtype).reshape(_shape(box))
    return shards


def on_devices(target: jax.ShapeDtypeStruct, shards: Mapping[Box, np.ndarray]) -> jax.Array:
    dtype = jax.dtypes.canonicalize_dtype(target.dtype)
    if dtype != target.dtype and any((x.astype(dtype) != x).any() for x in shards.values()):
        raise ValueError(f"{target.dtype} would be cut to {dtype}; turn on jax_enable_x64 first")
    return jax.make_array_from_callback(
        target.shape, target.sharding, lambda index: shards[_box(index, target.shape)]
    )


def _in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """As `map`. Unlike `Executor.map`, it keeps only a few results ahead of its reader."""
    with ThreadPoolExecutor(_THREADS) as pool:
        running = deque[Future[Any]]()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) == _THREADS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _blocks(shape: Sequence[int], most: int) -> Iterator[Box]:
    """Boxes of at most so many entries that fill a shape. They keep the last axes whole."""
    ranges = []
    for length in reversed(shape):
        step = min(length, most)
        ranges.append([(at, min(at + step, length)) for at in range(0, length, step)])
        most //= step
    return itertools.product(*reversed(ranges))


def _bytes(piece: Piece) -> bytes:
    starts, shape = [start for start, _ in piece.within], _shape(piece.within)
    if not isinstance(piece.shard, jax.Array):
        values = piece.shard[tuple(slice(*x) for x in piece.within)]
        return np.asarray(values, values.dtype.newbyteorder("<")).tobytes()
    # JAX keeps the host's copy of an array as long as the array, so only a temporary is fetched.
    with jax.enable_x64(True):
        if shape == piece.shard.shape:  # Compiling a slice for each small array would be slow.
            return np.asarray(jax.device_put(piece.shard, may_alias=False)).tobytes()
        return np.asarray(_slice(piece.shard, starts, shape)).tobytes()


@jax.jit(static_argnums=2)
def _slice(array: jax.Array, starts: Sequence[int], shape: tuple[int, ...]) -> jax.Array:
    # As integers, because XLA on a CPU would first widen a whole bfloat16 array.
    bits = array.view(np.uint16) if array.dtype == jax.numpy.bfloat16 else array
    return jax.lax.dynamic_slice(bits, starts, shape)


def _box(index: Any, shape: Sequence[int]) -> Box:
    return tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=True))


def _own_boxes(target: jax.ShapeDtypeStruct) -> set[Box]:
    indices = target.sharding.addressable_devices_indices_map(target.shape)
    return {_box(index, target.shape) for index in indices.values()}


def _shape(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def _overlap(one: Box, other: Box) -> bool:
    return all(a < d and c < b for (a, b), (c, d) in zip(one, other, strict=True))


def _part(box: Box, other: Box) -> tuple[slice, ...]:
    """The index, into the values of `box`, of what it has in common with `other`."""
    pairs = zip(box, other, strict=True)
    return tuple(slice(max(a, c) - a, min(b, d) - a) for (a, b), (c, d) in pairs)
