// A stand-in for libcuda.so.1 that runs a launch's grid on the CPU, one thread after another.
//
// The test compiles a .cu file for the host with the shims below, once for each kernel, and links those with this
// file compiled as DRIVER. It checks argument packing, grid arithmetic and contexts; it does not test a real driver.

#include <dlfcn.h>

#include <cmath>
#include <cstring>
#include <string>

struct ThreadIndex { unsigned x; };

#ifndef DRIVER

extern ThreadIndex blockIdx, threadIdx;
#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

#include SOURCE

#define JOIN(a, b) a##b
#define THREAD(name) JOIN(name, _thread)
extern "C" void THREAD(ENTRY)(const void* packed) {
  ENTRY(*(const Args*)packed);
}

#else

ThreadIndex blockIdx, threadIdx;
static thread_local int context_count = 0;
enum { OK = 0, INVALID_VALUE = 1, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NOT_FOUND = 500 };

static void* find_symbol(const std::string& name) {
  Dl_info self;
  dladdr(&blockIdx, &self);
  return dlsym(dlopen(self.dli_fname, RTLD_NOW), name.c_str());
}

extern "C" {
void* last_stream;

int cuInit(unsigned) { return OK; }
int cuGetExportTable(void**, const void*) { return NOT_FOUND; }  // NVRTC asks for one, for its own cache.
int cuDriverGetVersion(int* version) { return *version = 13000, OK; }
int cuDeviceGet(int* device, int index) { return *device = index, OK; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  return *value = attribute == 75 ? 8 : attribute == 76 ? 0 : 3, OK;  // sm_80, with three multiprocessors.
}
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &blockIdx, OK; }
int cuCtxPushCurrent(void* context) { return context == &blockIdx ? (context_count++, OK) : INVALID_CONTEXT; }
int cuCtxPopCurrent(void**) { return context_count-- ? OK : INVALID_CONTEXT; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, void*, int, size_t) { return *blocks = 4, OK; }

int cuModuleLoadData(void** module, const char* image) {
  *module = &blockIdx;
  return !context_count ? INVALID_CONTEXT : std::memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : OK;
}
int cuModuleGetFunction(void** function, void*, const char* name) {
  return (*function = find_symbol(name + std::string("_thread"))) ? OK : NOT_FOUND;
}

int cuLaunchKernel(void (*thread)(const void*), unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned, void* stream, void** parameters, void** extra) {
  if (!context_count) return INVALID_CONTEXT;
  if (!blocks || blocks >> 31 || threads > 1024 || blocks_y * blocks_z * threads_y * threads_z != 1 || extra)
    return INVALID_VALUE;
  last_stream = stream;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) thread(parameters[0]);
  return OK;
}

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
  return *function = find_symbol(name), OK;
}
}

#endif
