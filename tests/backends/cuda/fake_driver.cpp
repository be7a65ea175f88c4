// A libcuda.so.1 that runs nothing and prints each call, so that the real cuda-bindings can be driven with no GPU.
// The signatures are those of cuda.h. As in the real driver, each thread has a stack of contexts.

#include <stdint.h>
#include <stdio.h>
#include <string.h>

namespace {

enum { SUCCESS = 0, NOT_INITIALIZED = 3, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
enum { LAUNCH_OUT_OF_RESOURCES = 701, FAILING_STREAM = 13 };

using Handle = uintptr_t;
bool initialised;
thread_local Handle contexts[8];
thread_local int depth;

Handle current() { return depth ? contexts[depth - 1] : 0; }

int init(unsigned) { return initialised = true, SUCCESS; }
int device_get(int* device, int ordinal) { return *device = ordinal, initialised ? SUCCESS : NOT_INITIALIZED; }
int retain(Handle* context, int device) { return *context = 100 + device, SUCCESS; }
int version(int* number) { return *number = 12080, SUCCESS; }
int get_current(Handle* context) { return *context = current(), SUCCESS; }
int push(Handle context) { return contexts[depth++] = context, SUCCESS; }

int pop(Handle* context) {
  if (!depth) return INVALID_CONTEXT;
  *context = contexts[--depth];
  return SUCCESS;
}

int load(Handle* module, const void* image) {
  if (!current()) return INVALID_CONTEXT;
  if (memcmp(image, "\177ELF", 4)) return INVALID_IMAGE;
  *module = current();
  return SUCCESS;
}

int get_function(Handle* function, Handle module, const char* name) {
  if (module != current()) return INVALID_CONTEXT;
  printf("{\"loaded\": \"%s\"}\n", name), fflush(stdout);
  *function = module;
  return SUCCESS;
}

int launch(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
           unsigned block_z, unsigned shared_bytes, Handle stream, void** parameters, void** extra) {
  if (function != current() || extra) return INVALID_CONTEXT;
  if (stream == FAILING_STREAM) return LAUNCH_OUT_OF_RESOURCES;
  printf("{\"depth\": %d, \"context\": %zu, \"stream\": %zu, \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], "
         "\"shared\": %u, \"words\": [",
         depth, current(), stream, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes);
  for (int i = 0; i < 13; ++i) printf("%zu%s", static_cast<Handle*>(parameters[0])[i], i < 12 ? ", " : "]}\n");
  fflush(stdout);
  return SUCCESS;
}

}  // namespace

extern "C" int cuGetProcAddress_v2(const char* symbol, void** found, int, uint64_t, int*) {
  const struct {
    const char* name;
    void* function;
  } table[] = {
      {"cuInit", (void*)init},          {"cuDeviceGet", (void*)device_get}, {"cuDevicePrimaryCtxRetain", (void*)retain},
      {"cuCtxPushCurrent", (void*)push}, {"cuCtxPopCurrent", (void*)pop},    {"cuModuleLoadData", (void*)load},
      {"cuModuleGetFunction", (void*)get_function}, {"cuLaunchKernel", (void*)launch},
      {"cuCtxGetCurrent", (void*)get_current},      {"cuDriverGetVersion", (void*)version},
  };
  *found = nullptr;
  for (const auto& entry : table) {
    if (!strcmp(entry.name, symbol)) *found = entry.function;
  }
  return *found ? SUCCESS : NOT_FOUND;
}
