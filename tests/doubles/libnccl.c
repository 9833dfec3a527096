// Stands where libnccl.so.2 would, and passes each call on to nccl.py.
#include <stddef.h>
#include <stdint.h>

typedef struct { char internal[128]; } ncclUniqueId;
typedef struct ncclComm *ncclComm_t;

// Set from Python. It takes the function's name and its arguments.
intptr_t (*double_call)(const char *name, const uintptr_t *arguments);

#define CALL(...) double_call(__func__, (const uintptr_t[]){__VA_ARGS__})
#define AT (uintptr_t)

int ncclGetUniqueId(ncclUniqueId *id) { return CALL(AT id); }
int ncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank) { return CALL(AT comm, ranks, AT &id, rank); }
int ncclAllReduce(const void *from, void *to, size_t count, int type, int operation, ncclComm_t comm, void *stream) {
  return CALL(AT from, AT to, count, type, operation, AT comm, AT stream);
}
int ncclCommAbort(ncclComm_t comm) { return CALL(AT comm); }
const char *ncclGetErrorString(int status) { return (const char *)CALL(status); }
const char *ncclGetLastError(ncclComm_t comm) { return (const char *)CALL(AT comm); }
