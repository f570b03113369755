"""CUDA tensors for a CPU build of PyTorch.

Their device really is `cuda`, so host code cannot read them, and ops cannot mix them with CPU
tensors. Their bytes lie on the host, where each op runs its CPU kernel on aliases of them.
"""

import ctypes
from functools import partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mock_gpu import devices
from mock_gpu.devices import Stream, this_thread

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_CUDA, _C10_CUDA, _C10_META = 2, 1, 14
_POISON = 0xFF
_libraries = []

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def index_of(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return this_thread.gpu if index is None or index < 0 else index


def on_host(tensor):
    """An alias, which does not keep the memory alive."""
    if not tensor.is_cuda:
        return tensor
    storage, host = tensor.untyped_storage(), torch.device("cpu")
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), host, storage.nbytes()
    )
    # Unlike an inference tensor, it can be written in any mode.
    with torch.inference_mode(False):
        empty = torch.empty(0, dtype=tensor.dtype, device=host)
        return empty.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_gpu(tensor, gpu):
    devices.adopt(tensor.untyped_storage(), gpu)
    capsule = torch._C._to_dlpack(tensor.detach())
    # The device follows the data pointer in a DLTensor.
    place = (ctypes.c_int * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
    place[:] = _DLPACK_CUDA, gpu
    result = torch._C._from_dlpack(capsule)
    return aten.as_strided.default.redispatch(_CPU, result, tensor.shape, tensor.stride())


def _empty(op, *args, device, **options):
    tensor = op(*args, device=torch.device("cpu"), **options)
    ctypes.memset(tensor.untyped_storage().data_ptr(), _POISON, tensor.untyped_storage().nbytes())
    return _on_gpu(tensor, index_of(device))


def _resize(tensor, size, **options):
    if list(tensor.shape) != list(size):
        aten.set_.source_Tensor.redispatch(_CPU, tensor, tensor.new_empty(size))
    return tensor


def _copy(target, source, non_blocking=False):
    devices.note("copy")
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    stream = Stream.current((source if source.is_cuda else target).get_device())
    near, far = on_host(target), on_host(source)
    if non_blocking and not target.is_cuda:
        devices.not_capturing("a copy to pageable memory")
        stream.submit(lambda: near.view(-1).view(torch.uint8).fill_(_POISON))
        arrive = torch.inference_mode()(partial(near.copy_, far.clone()))
        stream.arriving.append((stream.submitted, arrive))
        return target
    stream.submit(partial(near.copy_, far), (target.data_ptr(), source.data_ptr()))
    if target.is_cuda != source.is_cuda and not non_blocking:
        stream.synchronize()
    return target


def _to_copy(tensor, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    form = {"dtype": dtype, "device": device, "memory_format": memory_format}
    return torch.empty_like(tensor, **form).copy_(tensor, non_blocking)


def _any_op(op, *args, **options):
    if op.is_view or op.overloadpacket in (aten.set_, aten.is_set_to):
        return op.redispatch(_CPU, *args, **options)
    tensors = [x for x in tree_leaves((args, options)) if isinstance(x, torch.Tensor)]
    places = {x.device for x in tensors if x.is_cuda or (x.ndim and "index" not in op.name())}
    if len(places) > 1:
        devices.refuse(f"{op} expected all tensors to be on the same device")
    gpu = index_of(places.pop() if places else options["device"])
    options |= {"device": torch.device("cpu")} if "device" in options else {}
    stream, addresses = Stream.current(gpu), [x.data_ptr() for x in tensors]
    devices.note("op", op.name())

    def on(convert):
        converted, named = tree_map_only(torch.Tensor, convert, (args, options))
        return partial(op, *converted, **named)

    given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | options
    written = [
        given[a.name] for a in op._schema.arguments if a.alias_info and a.alias_info.is_write
    ]
    if written:
        if any(x.numel() == 0 for x in written):
            shaped = on(lambda x: torch.empty_like(x, device="meta"))()
            for target, form in zip(written, tree_leaves(shaped), strict=True):
                _resize(target, form.shape)
        stream.submit(on(on_host), addresses)
        return written[0] if len(written) == 1 else tuple(written)
    compute, results = on(on_host), []
    if not this_thread.capture:
        stream.submit(lambda: results.append(compute()))
        if not isinstance(results[0], torch.Tensor | tuple | list):
            stream.synchronize()
        return tree_map_only(torch.Tensor, lambda x: _on_gpu(x.clone(), gpu), results[0])
    if op is aten._local_scalar_dense.default:
        devices.not_capturing("reading a tensor")
    shaped = on(lambda x: torch.empty_like(x, device="meta"))()
    made = tree_map_only(torch.Tensor, lambda x: torch.empty_like(x, device=f"cuda:{gpu}"), shaped)
    targets = list(map(on_host, tree_leaves(made)))
    stream.submit(lambda: torch._foreach_copy_(targets, tree_leaves(compute())), addresses)
    return made


def _register_device_guard():
    """C++ wants one for each kind of device. That of `meta` does nothing, so this is a copy of it
    whose third virtual method, `getDevice`, names the current GPU.
    """
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    guards = (ctypes.c_void_p * 16).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    original = ctypes.c_void_p.from_address(guards[_C10_META]).value
    methods = (ctypes.c_void_p * 32).from_buffer_copy(ctypes.string_at(original, 8 * 32))
    current = ctypes.CFUNCTYPE(ctypes.c_uint16)(lambda: _C10_CUDA | this_thread.gpu << 8)
    methods[2] = ctypes.cast(current, ctypes.c_void_p)
    guard = ctypes.c_void_p(ctypes.addressof(methods))
    guards[_C10_CUDA] = ctypes.addressof(guard)
    for each in (methods, current, guard):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))


def install():
    _register_device_guard()
    everything, ops = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend((everything, ops))
    everything.fallback(_any_op, "CUDA")
    for op in (aten.empty.memory_format, aten.empty_strided.default):
        ops.impl(op, partial(_empty, op), "CUDA")
    for name, function in {"copy_": _copy, "_to_copy": _to_copy, "resize_": _resize}.items():
        ops.impl(name, function, "CUDA")
