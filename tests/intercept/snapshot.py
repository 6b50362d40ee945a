"""All that a guard or an audit might leave behind in torch."""

import sys

import numpy as np
import torch
from torch.utils import _python_dispatch

from repro.records import Flags
from repro.runtime import bypass, signature


def thread_state():
    return {
        "included keys": repr(torch._C._dispatch_tls_local_include_set()),
        "excluded keys": repr(torch._C._dispatch_tls_local_exclude_set()),
        "dispatch modes": _python_dispatch._get_current_dispatch_mode_stack(),
        "mode flags": {name: on for name, on in vars(_python_dispatch).items() if name.startswith("_is_in_")},
        "function modes": torch.overrides._get_current_function_mode_stack(),
        "torch function": torch._C._get_torch_function_state(),
        "grad": (torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled(), torch.is_inference_mode_enabled()),
        "flags": Flags.current(),
        "numpy": np.geterr(),
        "locks": [lock for lock in bypass.locks if lock._is_owned()],
    }


def is_hooked():
    return any(signature.has_kernel(name, "BackendSelect") for name in ("aten::convolution", "aten::sin"))


def changes_to_torch():
    """The names of our wrappers, passes and import hooks that are in place."""
    owners = [
        torch.cuda.CUDAGraph,
        torch.autocast,
        torch._decomp.decompositions,
        torch.utils.checkpoint,
        sys.modules.get("torch._inductor"),
        getattr(sys.modules.get("torch._inductor.output_code"), "CompiledFxGraph", None),
        getattr(sys.modules.get("torch._functorch._aot_autograd.autograd_cache"), "AOTAutogradCache", None),
    ]
    attributes = [item for owner in filter(None, owners) for item in vars(owner).items()]
    wrappers = [name for name, each in attributes if "_repro_patch" in getattr(each, "__dict__", ())]
    passes = getattr(sys.modules.get("torch._inductor.codegen.common"), "custom_backend_passes", {}).values()
    return wrappers + [str(each) for each in (*passes, *sys.meta_path) if "repro.intercept" in str(each)]
