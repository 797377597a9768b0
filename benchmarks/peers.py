"""The plugins that ours is measured against."""

import ctypes
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def build(source, library, *flags):
    compiler = os.environ.get("CXX", "c++")
    command = [compiler, "-std=c++17", "-O2", "-shared", "-fPIC", f"-I{HERE.parent / 'csrc'}"]
    subprocess.run([*command, *flags, HERE / source, "-o", library], check=True)
    return library


def inspector_settings(folder):
    """Without these NCCL Inspector records nothing. Other peers ignore them."""
    return {
        "NCCL_INSPECTOR_ENABLE": "1",
        "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS": "500",
        "NCCL_INSPECTOR_DUMP_MIN_SIZE_BYTES": "0",
        "NCCL_INSPECTOR_DUMP_DIR": str(folder),
    }


def load_cuda_stand_ins(folder):
    for name in ("libcuda.so", "libcudart.so.12", "libcudart.so.13"):
        library = build("cuda_stand_ins.cc", folder / name, f"-Wl,-soname,{name}")
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
