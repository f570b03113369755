"""Collectives among processes of one worker each, on `torch.distributed`.

gloo and NCCL lack some element types, and their minimum and maximum may drop NaN. So they are
trusted with sums of floats only. Everything else travels as bytes and is reduced on arrival, in
the workers' order, as it would be in one process.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist

from meshloom.core.errors import ExecutionError
from meshloom.runtime.arrays import Array, to_torch
from meshloom.runtime.collectives.backend import Backend, Exchange, Membership
from meshloom.runtime.session.options import START_SECONDS
from meshloom.runtime.targets.device import Device
from meshloom.runtime.targets.tensors import reduce_tensors

_GLOO_RING_BYTES = 1 << 20
"""Below this, one direct exchange is several times faster than the rounds of gloo's ring."""


def _renamed(new: str, old: str) -> Callable[..., object]:
    function: Callable[..., object] = getattr(dist, new if hasattr(dist, new) else old)
    return function


all_gather_into = _renamed("all_gather_single", "all_gather_into_tensor")
_reduce_scatter = _renamed("reduce_scatter_single", "reduce_scatter_tensor")


def leave(group: dist.ProcessGroup | None) -> None:
    """Its connections close when the last reference to it goes."""
    # The caller's own `destroy_process_group` may have come first.
    with suppress(ValueError, AssertionError):
        dist.destroy_process_group(group)


class DistributedBackend(Backend):
    def __init__(self, transport: str, membership: Membership) -> None:
        super().__init__(membership)
        mesh, (worker, gpu) = membership.mesh, next(iter(membership.gpus.items()))
        if membership.kind == "thread":
            raise ExecutionError(
                f'the collective back end "{transport}" needs the session "process" or '
                '"torchrun"; in a thread session use "local"'
            )
        if (gpu is None) != (transport == "gloo"):
            raise ExecutionError(
                f'the collective back end "{transport}" does not suit the target: use "nccl" for '
                '"cuda", and "gloo" for the others'
            )
        if gpu is not None:
            torch.cuda.set_device(gpu)
        patience = timedelta(seconds=membership.timeout + START_SECONDS)
        if (path := membership.rendezvous) is not None:
            store = dist.FileStore(str(path), mesh.size)  # type: ignore[attr-defined]
            dist.init_process_group(
                transport, store=store, rank=worker, world_size=mesh.size, timeout=patience
            )
        made: dict[tuple[int, ...], dist.ProcessGroup] = {}
        self._groups: dict[str | None, dist.ProcessGroup] = {}
        for axis in (*mesh.axes, None):
            for members in membership.groups(axis):
                # Every process has to make every group, in the same order.
                if members not in made:
                    made[members] = dist.new_group(list(members), patience, transport)
                if worker in members:
                    self._groups[axis] = made[members]
                    made[members].set_timeout(timedelta(seconds=membership.timeout))
        self._on_gpu = gpu is not None
        self._devices: set[Device[Any]] = set()
        if self._on_gpu:
            _resetting_graphs_at_shutdown().add(self)

    def reset_graphs_of(self, group: dist.ProcessGroup) -> None:
        if group in self._groups.values():
            for device in self._devices:
                device.reset_graphs()

    def abort(self) -> None:
        for group in dict.fromkeys(self._groups.values()) if self._on_gpu else ():
            self.reset_graphs_of(group)
            group.abort()

    def close(self) -> None:
        for group in dict.fromkeys(self._groups.values()):
            leave(group)
        self._groups.clear()

    def all_reduce(self, exchange: Exchange) -> None:
        source, target, group = self._operands(exchange)
        if _is_native(exchange.reduction, source):
            if target.data_ptr() != source.data_ptr():
                target.copy_(source)
            dist.all_reduce(target, group=group)
            return
        _reduce_on_arrival(exchange.reduction, source.repeat(group.size()), target, group)

    def all_gather(self, exchange: Exchange) -> None:
        source, target, group = self._operands(exchange)
        all_gather_into(_bytes(target), _bytes(source), group=group)

    def reduce_scatter(self, exchange: Exchange) -> None:
        source, target, group = self._operands(exchange)
        if _is_native(exchange.reduction, source):
            _reduce_scatter(target, source, group=group)
            return
        _reduce_on_arrival(exchange.reduction, source, target, group)

    def all_to_all(self, exchange: Exchange) -> None:
        source, target, group = self._operands(exchange)
        dist.all_to_all_single(_bytes(target), _bytes(source), group=group)

    def broadcast(self, exchange: Exchange) -> None:
        source, target, group = self._operands(exchange)
        if group.rank() == exchange.root:
            target.copy_(source)
        dist.broadcast(_bytes(target), group=group, group_src=exchange.root)

    def scatter(self, exchange: Exchange) -> None:
        source, target, group = self._operands(exchange)
        rows = _rows_on_root(source, group, exchange.root)
        dist.scatter(_bytes(target), rows, group=group, group_src=exchange.root)

    def gather(self, exchange: Exchange) -> None:
        source, target, group = self._operands(exchange)
        rows = _rows_on_root(target, group, exchange.root)
        dist.gather(_bytes(source), rows, group=group, group_dst=exchange.root)

    def send(self, exchange: Exchange) -> None:
        group = self._group(exchange)
        for source in exchange.sources:
            dist.send(_bytes(_flat(source)), group=group, group_dst=exchange.receiver)
        for target in exchange.targets:
            dist.recv(_bytes(_flat(target)), group=group, group_src=exchange.root)

    def _operands(self, exchange: Exchange) -> tuple[torch.Tensor, torch.Tensor, dist.ProcessGroup]:
        source, target = map(_flat, (*exchange.sources, *exchange.targets))
        return source, target, self._group(exchange)

    def _group(self, exchange: Exchange) -> dist.ProcessGroup:
        self._devices.add(exchange.device)
        return self._groups[exchange.axis]


@cache
def _resetting_graphs_at_shutdown() -> WeakSet[DistributedBackend]:
    """NCCL waits for ever if it is shut down while a CUDA graph holds its collectives. That may be
    the work of the caller's own `destroy_process_group`, for which PyTorch has no hook.
    """
    backends, shutdown = WeakSet[DistributedBackend](), dist.ProcessGroup.shutdown

    def after_graphs(group: dist.ProcessGroup) -> None:
        for backend in backends:
            backend.reset_graphs_of(group)
        shutdown(group)

    dist.ProcessGroup.shutdown = after_graphs  # type: ignore[method-assign, assignment]
    return backends


def _flat(buffer: torch.Tensor | Array) -> torch.Tensor:
    """A tensor over the same memory."""
    return (buffer if isinstance(buffer, torch.Tensor) else to_torch(buffer)).view(-1)


def _rows_on_root(
    stack: torch.Tensor, group: dist.ProcessGroup, root: int
) -> list[torch.Tensor] | None:
    return list(_bytes(stack).chunk(group.size())) if group.rank() == root else None


def _is_native(reduction: str, source: torch.Tensor) -> bool:
    if reduction != "sum" or not source.is_floating_point():
        return False
    # Both libraries round a 16-bit sum at each hop. Only between GPUs is that worth the speed.
    return source.is_cuda or (source.itemsize >= 4 and source.nbytes >= _GLOO_RING_BYTES)


def _reduce_on_arrival(
    reduction: str, rows: torch.Tensor, target: torch.Tensor, group: dist.ProcessGroup
) -> None:
    parts = torch.empty_like(rows)
    dist.all_to_all_single(_bytes(parts), _bytes(rows), group=group)
    reduce_tensors(reduction, parts.chunk(group.size()), target)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8)
