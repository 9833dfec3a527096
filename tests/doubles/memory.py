"""Host memory that plays device or pinned memory, and knows its own bounds."""

import ctypes
import mmap

# Larger allocations stay untouched, so that a pool of many gigabytes costs nothing.
_LARGEST_POISONED = 64 << 20
_MAP_NORESERVE = 0x4000


class Memory:
    def __init__(self):
        self._regions = {}

    def __len__(self):
        return len(self._regions)

    @property
    def used(self):
        return sum(map(len, self._regions.values()))

    def allocate(self, size):
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(region))
        if size <= _LARGEST_POISONED:
            ctypes.memset(address, 0xFF, size)  # NaN in every float type, and -1 as an integer
        self._regions[address] = region
        return address

    def free(self, address):
        return self._regions.pop(address, None) is not None

    def holds(self, address, size):
        """Whether all these bytes lie in one allocation."""
        return any(start <= address <= start + len(region) - size for start, region in self._regions.items())
