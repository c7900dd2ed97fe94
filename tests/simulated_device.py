"""A second device for machines without one: a torch backend that runs the CPU's kernels.

As on CUDA, its tensors do not mix with the host's or convert to NumPy. It records each operation that would make the
host wait for a GPU. torch cannot unregister a backend, and allows only one accelerator in a process.
"""

import contextlib
import functools
import warnings
from types import SimpleNamespace

import torch
from torch.utils import backend_registration

NAME = "simulated"
waits = []  # The operations so far that read from the device, or copied to it.

aten = torch.ops.aten
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_"}
_SPARSE_PARTS = {"crow_indices", "col_indices", "values", "_values", "_indices", "indices", "_nnz", "sparse_dim"}
_SPARSE_PARTS |= {"dense_dim", "is_coalesced", "_coalesced_"}
_INDEXING = {"index", "_index_put_impl_"}  # These take indices from the host too.
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
# The host needs these results, or their sizes.
_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "repeat_interleave", "bincount", "_unique2"}
_READS |= {"unique_consecutive", "unique_dim", "_to_sparse", "_coalesce"}


class _Module(backend_registration._DummyBackendModule):
    device = staticmethod(contextlib.nullcontext)
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))
    manual_seed = staticmethod(torch.default_generator.manual_seed)
    get_device_properties = staticmethod(lambda device: SimpleNamespace(total_memory=24 * 2**30))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


def _native(op, key):
    """The host's kernel, for an operation that touches no values."""
    return functools.partial(op.redispatch, torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)))


_set = _native(aten.set_.source_Storage_storage_offset, "CPU")


def _lent(storage):
    twin = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device(NAME, 0), storage.nbytes())
    twin.host = storage
    twin.clone = lambda: _lent(storage.clone())  # For `deepcopy`: the device has no allocator.
    return twin


def _alias(tensor, device):
    """The same memory as a tensor of the other device."""
    if tensor.layout == torch.sparse_csr:
        parts = (_alias(part, device) for part in (tensor.crow_indices(), tensor.col_indices(), tensor.values()))
        return torch.sparse_csr_tensor(*parts, tensor.shape, device=device, check_invariants=False)
    if tensor.is_sparse:
        parts = (_alias(part, device) for part in (tensor._indices(), tensor._values()))
        return torch.sparse_coo_tensor(*parts, tensor.shape, check_invariants=False)._coalesced_(tensor.is_coalesced())
    storage = tensor.untyped_storage()
    if device == "cpu":
        result = torch.empty(0, dtype=tensor.dtype, device=device)
        result.set_(storage.host, tensor.storage_offset(), tensor.shape, tensor.stride())
    else:
        result = _point_at(torch._C._acc.create_empty_tensor((0,), tensor.dtype), _lent(storage), tensor)
    torch._C._set_conj(result, tensor.is_conj())
    torch._C._set_neg(result, tensor.is_neg())
    return result


def _point_at(tensor, storage, like):
    return _set(tensor, storage, like.storage_offset(), like.shape, like.stride())


def _run(op, name, *args, **kwargs):
    if name == "equal" and args[0] is args[1]:  # CUDA answers this without looking.
        return True
    originals = {}

    def to_host(value):
        if isinstance(value, list | tuple):
            return [to_host(each) for each in value]
        if not isinstance(value, torch.Tensor):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        if name in _READS or (name in _INDEXING and value.dtype == torch.bool and value is not args[0]):
            waits.append(name)
        if not value.is_cpu:
            host = _alias(value, "cpu")
            if name in _PRODUCTS and host.dtype == torch.float32 and torch.get_float32_matmul_precision() != "highest":
                host = (host.view(torch.int32) & -(2**13)).view(torch.float32)  # TF32 keeps 10 of the 23 bits.
            originals[id(host)] = value, host
            return host
        if name in _INDEXING and value is not args[0] and value.dim() and not value.is_floating_point():
            waits.append("index from the host")
        elif value.dim() or not (torch.Tag.pointwise in op.tags or name in _INDEXING or "fill" in name):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got one on the CPU")
        return value

    def to_device(value):
        if isinstance(value, list | tuple):
            return type(value)(map(to_device, value))
        if id(value) not in originals:
            return _alias(value, NAME) if isinstance(value, torch.Tensor) else value
        original = originals[id(value)][0]
        if original.shape != value.shape or original.stride() != value.stride():  # It was resized.
            _point_at(original, _lent(value.untyped_storage()), value)
        return original

    # A number that stood for a tensor arrives as a number again, which some overloads refuse.
    run = op.overloadpacket if name in ("remainder", "fmod", "bitwise_or", "bitwise_and") else op
    return to_device(run(*to_host(args), **{key: to_host(value) for key, value in kwargs.items()}))


def _copy(source, target, non_blocking=False):
    if source.device != target.device:
        waits.append("copy from the host" if source.is_cpu else "copy to the host")
    (target if target.is_cpu else _alias(target, "cpu")).copy_(source if source.is_cpu else _alias(source, "cpu"))
    return target


@contextlib.contextmanager
def device():
    _register()
    with torch.autograd.set_multithreading_enabled(False):  # Autograd has no thread for a device that came late.
        yield torch.device(NAME, 0)


@functools.cache
def _register():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    library = torch.library.Library("aten", "IMPL")
    library.impl("_copy_from", _copy, "PrivateUse1")
    for key in ("Conjugate", "Negative"):  # Resolving these bits is itself a copy.
        library.impl("_copy_from", torch.library.fallthrough_kernel, key)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # `module.to` then keeps each Parameter, as it does for CUDA.
        library.impl("_has_compatible_shallow_copy_type", lambda old, new: old.layout == new.layout, key)
    for layout in ("", "Sparse", "SparseCsr"):
        for full_name in torch._C._dispatch_get_registrations_for_dispatch_key(f"{layout}CPU"):
            space, _, overload = full_name.partition("::")
            name, _, variant = overload.partition(".")
            if space != "aten":
                continue
            op = getattr(getattr(aten, name), variant or "default")
            as_it_is = name in _SPARSE_PARTS or name.startswith("_sparse_coo_tensor") if layout else name in _VIEWS
            kernel = _native(op, f"{layout}CPU") if as_it_is else functools.partial(_run, op, name)
            with warnings.catch_warnings(action="ignore"):
                library.impl(op, kernel, f"{layout}PrivateUse1")
    return library  # Its kernels last as long as it does.
