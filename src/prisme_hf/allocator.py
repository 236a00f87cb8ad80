"""glibc's allocator, which by default hands large blocks back to the system at every step."""

import ctypes
import gc
import platform

# mallopt's numbers for its settings.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    """Reuse activations' pages rather than fault in new ones. For our own processes only."""
    if _IS_GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 256 << 20)


def release_unused_models() -> None:
    """An adapter and its backbone refer to each other, so only the garbage collector frees them."""
    gc.collect()
    release_free_memory()


def release_free_memory() -> None:
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
