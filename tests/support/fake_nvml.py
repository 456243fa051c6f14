"""A shared library with NVML's functions and layouts. It has three GPUs, the last a MIG one."""

import shutil
import subprocess

import pytest

GIB = 2**30
SOURCE = """
#include <string.h>
typedef struct { unsigned gpu, memory; } nvmlUtilization_t;
typedef struct { unsigned long long total, free, used; } nvmlMemory_t;
enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6 };
static unsigned gpus[] = {0, 1, 2}, is_open;

int nvmlInit_v2(void) { is_open = 1; return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return is_open ? SUCCESS : UNINITIALIZED; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, unsigned **gpu) {
    return index < 3 ? *gpu = gpus + index, SUCCESS : INVALID_ARGUMENT;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, unsigned **gpu) {
    return strcmp(uuid, "GPU-b") ? NOT_FOUND : nvmlDeviceGetHandleByIndex_v2(1, gpu);
}
int nvmlDeviceGetUtilizationRates(unsigned *gpu, nvmlUtilization_t *rates) {
    *rates = (nvmlUtilization_t){50 + 25 * *gpu, 7};
    return *gpu == 2 ? NOT_SUPPORTED : SUCCESS;
}
int nvmlDeviceGetMemoryInfo(unsigned *gpu, nvmlMemory_t *memory) {
    unsigned long long total = 80ULL << 30, used = (10ULL + *gpu) << 30;
    *memory = (nvmlMemory_t){total, total - used, used};
    return SUCCESS;
}
"""


def build(folder):
    compiler = shutil.which("cc") or pytest.skip("there is no C compiler")
    library = folder / "libnvidia-ml.so.1"
    words = [compiler, "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(words, input=SOURCE, text=True, check=True)
    return library
