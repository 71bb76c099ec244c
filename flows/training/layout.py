"""How the training state and a batch are laid out over devices and micro-batches."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from flows.data.dataset import Batch
from flows.errors import InputError, check_positive
from flows.execution import micro_batch_rows

AXES = ("data", "fsdp")
ROWS, WHOLE = PartitionSpec(AXES), PartitionSpec()


def make_mesh(fsdp: int = 1) -> Mesh:
    """All devices of all hosts, in groups of `fsdp` that share one copy of the state."""
    count = jax.device_count()
    fsdp = group_size(fsdp, count)
    if jax.default_backend() == "tpu" and not hasattr(jax.devices()[0], "slice_index"):
        return jax.make_mesh((count // fsdp, fsdp), AXES, axis_types=(AxisType.Auto,) * 2)
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return Mesh(np.array(devices).reshape(-1, fsdp), AXES)


def group_size(fsdp: int, devices: int) -> int:
    """The checked number of devices that share one copy of the state; -1 stands for all."""
    if fsdp != -1 and (fsdp < 1 or devices % fsdp):
        raise InputError(f"fsdp must divide the {devices} devices, or be -1 for all, not {fsdp}.")
    return devices if fsdp == -1 else fsdp


def state_spec(shape: tuple[int, ...], fsdp: int) -> PartitionSpec:
    """Shards the longest axis that divides evenly; an array without one is copied."""
    even = [axis for axis, size in enumerate(shape) if size % fsdp == 0]
    if fsdp == 1 or not even:
        return WHOLE
    return PartitionSpec(*[None] * max(even, key=lambda axis: (shape[axis], axis)), "fsdp")


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each device works through `chunks` micro-batches of `rows` rows.

    A host pads its share of the batch with rows of weight zero, so any batch size will do.
    """

    mesh: Mesh
    batch_size: int
    chunks: int
    rows: int

    @classmethod
    def plan(cls, mesh: Mesh, batch_size: int, row_values: int, accumulate: int | None) -> "Layout":
        """`accumulate` micro-batches a device; None is one, or on a CPU what fits its cache."""
        share = -(-batch_size // mesh.size)
        if accumulate is None:
            accumulate = -(-share // (micro_batch_rows(row_values) or share))
        check_positive(batch_size=batch_size, accumulate=accumulate)
        chunks = min(accumulate, share)
        return cls(mesh, batch_size, chunks, -(-share // chunks))

    @property
    def sharded(self) -> bool:
        return self.mesh.shape["fsdp"] > 1

    @property
    def host_rows(self) -> int:
        """The rows that a host supplies, padding included."""
        return self.chunks * self.rows * self.mesh.size // jax.process_count()

    def real_rows(self) -> Int[np.ndarray, " batch_size"]:
        """Where the examples stand in a padded training batch."""
        hosts = jax.process_count()
        starts = np.arange(hosts)[:, None] * self.host_rows
        return (starts + np.arange(self.batch_size // hosts)).ravel()

    def shardings(self, state: Any) -> Any:
        fsdp = self.mesh.shape["fsdp"]
        return jax.tree.map(lambda a: NamedSharding(self.mesh, state_spec(a.shape, fsdp)), state)

    def place(self, batch: Batch) -> Batch:
        """The global batch on the devices, from this host's share, which has a "weight"."""
        count = len(batch["weight"])
        if count < self.host_rows:
            rows = np.arange(self.host_rows)
            batch = jax.tree.map(lambda array: array[np.minimum(rows, count - 1)], batch)
            batch["weight"] = batch["weight"] * (rows < count)
        sharding = NamedSharding(self.mesh, ROWS)
        if jax.process_count() == 1:
            return jax.device_put(batch, sharding)
        return jax.make_array_from_process_local_data(sharding, batch)
