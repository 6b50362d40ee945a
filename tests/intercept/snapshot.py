"""All that a guard or an audit might leave behind in torch."""

import numpy as np
import torch
from torch.utils import _python_dispatch

from repro.internals import threads
from repro.records import Flags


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
        "locks": [lock for lock in threads.locks if lock._is_owned()],
    }
