"""Tells from a GPU kernel's name whether it communicates, and whose kernel it is."""

import re
from functools import lru_cache

from nccl_prof.importers import torch_names

# NCCL has ncclKernel_*, ncclDevKernel_* and ncclSymkDevKernel_*. RCCL has generic kernels, which
# are ncclDevKernel_Generic_*, rccl_main_kernel and mscclKernel_*. A name may still be mangled.
_NCCL = re.compile(r"(?:_Z\d+)?(?:(?:n|r|ms)ccl\w*?Kernel|rccl_main_kernel)")
# This finds a collective's name. One that begins with "all" must start a word, in snake case or in
# camel case. Plain reduce, gather, scatter and broadcast are not here, since many kernels that only
# compute have those words in their names.
_COLLECTIVE = re.compile(
    r"(?:(?<![A-Za-z])a|(?<![A-Z])A)(?i:ll_?(?:reduce|gather|to_?all))|(?i:reduce_?scatter)"
)
# This is vLLM's own all-reduce.
_CROSS_DEVICE_REDUCE = "cross_device_reduce"
# torch.compile builds a fused kernel's name from the operators around it. The name may therefore
# contain a collective, although the kernel only computes.
_FUSED = re.compile(r"triton_[a-z]+_fused")


@lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    """Remove the return type, the namespaces, the template arguments and the parameters."""
    qualified = re.split(r"[(<]", name.replace("(anonymous namespace)", ""), maxsplit=1)[0]
    return re.split(r"::| ", qualified.strip())[-1]


def is_nccl(name: str) -> bool:
    return bool(_NCCL.match(short_name(name)))


@lru_cache(maxsize=4096)
def collective_in(name: str) -> str | None:
    """Return the collective, such as "AllReduce", that another library's kernel carries out."""
    name = short_name(name)
    if _CROSS_DEVICE_REDUCE in name:
        return "AllReduce"
    found = None if _FUSED.match(name) else _COLLECTIVE.search(name)
    return None if found is None else torch_names.func_of(found[0])
