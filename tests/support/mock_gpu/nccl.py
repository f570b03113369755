"""NCCL, played by gloo, with the rules that NCCL adds. Where NCCL would hang, this refuses."""

import os
import weakref
from functools import partial, wraps

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from mock_gpu import devices
from mock_gpu.devices import Stream, this_thread
from mock_gpu.tensors import on_host

_COLLECTIVES = (
    *("all_reduce", "all_to_all_single", "broadcast", "scatter", "gather", "send", "recv"),
    *("all_gather_single", "all_gather_into_tensor"),
    *("reduce_scatter_single", "reduce_scatter_tensor"),
)

_connected = {}
"""By name, for each NCCL group: whether it has been used, which makes its communicator."""


def _making_group(make):
    @wraps(make)
    def call(*args, **options):
        is_nccl = "nccl" in (*args, options.get("backend"))
        args, options = tree_map_only(str, lambda x: {"nccl": "gloo"}.get(x, x), (args, options))
        made = make(*args, **options)
        if is_nccl and isinstance(group := made or dist.group.WORLD, dist.ProcessGroup):
            _connected[group.group_name] = False
        return made

    return call


def _connect(group, gpu):
    places = [None] * group.size()
    dist.all_gather_object(places, (os.environ.get("NCCL_HOSTID"), gpu), group=group)
    if len(set(places)) < len(places):
        devices.refuse("NCCL: Duplicate GPU detected")


def _collective(name, function):
    @wraps(function)
    def call(*args, group=None, **options):
        group = group or dist.group.WORLD
        if group.group_name not in _connected:
            return function(*args, group=group, **options)
        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        if not all(x.is_cuda and x.is_contiguous() for x in tensors):
            devices.refuse("NCCL: tensors must be dense and on a GPU")
        gpu = tensors[0].get_device()
        if not _connected[group.group_name]:
            devices.not_capturing("making a communicator")
            if name not in ("send", "recv"):
                _connect(group, gpu)
            _connected[group.group_name] = True
        if this_thread.capture:
            this_thread.capture.groups.add(group.group_name)
        devices.note("collective", name)
        work = partial(
            function, *tree_map_only(torch.Tensor, on_host, args), group=group, **options
        )
        return Stream.current(gpu).submit(work, [x.data_ptr() for x in tensors])

    return call


def _release(names, how):
    if any(graph.groups & names for graph in list(devices.graphs)):
        devices.refuse("NCCL would wait for ever for a live graph that holds its collectives")
    for name in names & _connected.keys():
        del _connected[name]
        devices.note(how)


def _ending(how):
    """A failed job must abort: a shutdown waits for the collectives in flight."""
    end = getattr(dist.ProcessGroup, how)

    def call(group):
        _release({group.group_name}, how)
        if how == "shutdown":
            end(group)

    return call


def install():
    dist.init_process_group = _making_group(dist.init_process_group)
    dist.new_group = _making_group(dist.new_group)
    dist.ProcessGroup.shutdown, dist.ProcessGroup.abort = _ending("shutdown"), _ending("abort")
    for name in filter(partial(hasattr, dist), _COLLECTIVES):
        setattr(dist, name, _collective(name, getattr(dist, name)))
    # The interpreter destroys the groups that are left, after all later finalisers have run.
    weakref.finalize(dist, lambda: _release(set(_connected), "exit"))
