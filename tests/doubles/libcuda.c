// Stands where libcuda.so.1 would, and passes each call on to cuda_driver.py.
// So the real cuda-bindings do the marshalling, and ctypes finds a driver too.
#include <stdint.h>

typedef int (*Function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t);

// Set from Python. Gives null for a function that the double does not have.
Function (*double_find)(const char *name);

int cuGetProcAddress_v2(const char *name, Function *found, int version, uint64_t flags, int *status) {
  *found = double_find(name);
  if (status) *status = *found ? 0 : 1;
  return 0;
}

// What callers look up by symbol. None takes more than four arguments, which all travel in registers.
#define EXPORT(symbol, name) \
  int symbol(uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d) { return double_find(#name)(a, b, c, d); }

EXPORT(cuInit, cuInit)
EXPORT(cuDriverGetVersion, cuDriverGetVersion)
EXPORT(cuDeviceGet, cuDeviceGet)
EXPORT(cuDeviceGetCount, cuDeviceGetCount)
EXPORT(cuDeviceGetName, cuDeviceGetName)
EXPORT(cuDeviceGetAttribute, cuDeviceGetAttribute)
EXPORT(cuDeviceTotalMem_v2, cuDeviceTotalMem)
EXPORT(cuLaunchHostFunc, cuLaunchHostFunc)
