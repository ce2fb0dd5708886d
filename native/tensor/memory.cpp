// Freed blocks are kept for reuse, because touching fresh pages costs more than most kernels.
#include "tensor/memory.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <new>

#include "python.h"
#include "tensor/guard.h"

namespace tapeflow {
namespace {

constexpr size_t kHeader = 64;        // Holds the Storage and keeps the data aligned.
constexpr size_t kLarge = 256 << 10;  // From here on, blocks are mapped from the system.
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kSmallLimit = 64 << 20;  // Bytes of small blocks kept.
constexpr size_t kLargeSlack = 64 << 20;  // Bytes of large blocks kept beyond the peak in use.
constexpr int kClasses = 4 * 19;

struct Cache {
  std::mutex mutex;
  std::vector<void*> small[kClasses];
  std::vector<std::pair<void*, size_t>> large;  // Oldest first.
  size_t small_idle = 0, large_idle = 0, large_used = 0, large_peak = 0;
};

Cache& cache = *new Cache;  // Never destroyed: tensors may outlive static destructors.

// Four sizes for each power of two, so at most a quarter of a block is wasted.
int size_class(size_t bytes) {
  int power = 63 - __builtin_clzll(bytes - 1);
  return 4 * power + (((bytes - 1) >> (power - 2)) & 3);
}

size_t class_size(int index) { return size_t(5 + index % 4) << (index / 4 - 2); }

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

size_t physical_memory() { return size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE); }

// The machine's memory, or less if the process has a limit.
std::atomic<size_t> usable_bytes{physical_memory()};

size_t usable_memory() { return usable_bytes.load(std::memory_order_relaxed); }

// Unmaps the oldest idle blocks until at most `limit` bytes are left. The caller holds the lock.
void trim_large(size_t limit) {
  auto block = cache.large.begin();
  for (; cache.large_idle > limit; ++block) {
    munmap(block->first, block->second);
    cache.large_idle -= block->second;
  }
  cache.large.erase(cache.large.begin(), block);
}

void* map_pages(size_t bytes) {
  void* block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
  if (bytes >= kHugePage) madvise(block, bytes, MADV_HUGEPAGE);
#endif
  return block;
}

void* take_large(size_t& bytes) {
  bytes = round_up(bytes, bytes >= 4 * kHugePage ? kHugePage : 64 << 10);
  std::lock_guard<std::mutex> lock(cache.mutex);
  auto best = cache.large.end();
  for (auto block = cache.large.begin(); block != cache.large.end(); ++block) {
    bool fits = block->second >= bytes && block->second <= bytes + bytes / 4;
    if (fits && (best == cache.large.end() || block->second <= best->second)) best = block;
  }
  void* memory;
  if (best != cache.large.end()) {
    std::tie(memory, bytes) = *best;
    cache.large.erase(best);
    cache.large_idle -= bytes;
  } else {
    // Idle blocks may not raise the footprint much above what the program has needed at once.
    size_t needed = cache.large_used + bytes, peak = std::max(cache.large_peak, needed);
    size_t room = usable_memory() - std::min(needed, usable_memory());
    // Nor may they take more than half of the memory that is left.
    trim_large(std::min(peak - needed + std::max(peak / 8, kLargeSlack), room / 2));
    if (!(memory = map_pages(bytes))) {
      trim_large(0);
      if (!(memory = map_pages(bytes))) return nullptr;
    }
  }
  cache.large_used += bytes;
  cache.large_peak = std::max(cache.large_peak, cache.large_used);
  return memory;
}

void* take_small(size_t& bytes) {
  int index = size_class(std::max(bytes, 4 * kHeader));
  bytes = class_size(index);
  {
    std::lock_guard<std::mutex> lock(cache.mutex);
    if (auto& idle = cache.small[index]; !idle.empty()) {
      void* memory = idle.back();
      idle.pop_back();
      cache.small_idle -= bytes;
      return memory;
    }
  }
  return std::aligned_alloc(kHeader, round_up(bytes, kHeader));
}

void give_back(Storage* storage) {
  size_t bytes = storage->capacity;
  std::lock_guard<std::mutex> lock(cache.mutex);
  if (bytes > kLarge) {
    cache.large.emplace_back(storage, bytes);
    cache.large_used -= bytes;
    cache.large_idle += bytes;
    trim_large(usable_memory() / 4);
  } else if (cache.small_idle + bytes <= kSmallLimit) {
    cache.small[size_class(bytes)].push_back(storage);
    cache.small_idle += bytes;
  } else {
    std::free(storage);
  }
}

Buffer cached(size_t bytes) {
  size_t capacity = bytes + kHeader;
  void* memory = capacity > kLarge ? take_large(capacity) : take_small(capacity);
  if (!memory) return Buffer();
  auto* storage = new (memory) Storage;
  storage->destroy = give_back;
  storage->capacity = capacity;
  return Buffer(storage, static_cast<char*>(memory) + kHeader);
}

Buffer (*source)(size_t bytes) = cached;

std::atomic<size_t> handed_out{0};

// A running total, by which tests measure copying without a clock.
PyObject* allocated_bytes(PyObject*, PyObject*) { return PyLong_FromSize_t(handed_out); }

// set_memory_limit(bytes), where 0 stands for no limit.
PyObject* set_memory_limit(PyObject*, PyObject* bytes) {
  return guarded([&] {
    int64_t limit = to_int(bytes);
    usable_bytes = limit > 0 ? std::min<size_t>(limit, physical_memory()) : physical_memory();
    return none();
  });
}

Extension extension([](PyObject* module) {
  static PyMethodDef functions[] = {{"allocated_bytes", allocated_bytes, METH_NOARGS, nullptr},
                                    {"set_memory_limit", set_memory_limit, METH_O, nullptr},
                                    {}};
  check(PyModule_AddFunctions(module, functions) == 0);
  if (auto checked = checked_allocator()) source = checked;
  auto unlock = [] { cache.mutex.unlock(); };
  pthread_atfork([] { cache.mutex.lock(); }, unlock, unlock);
});

}  // namespace

Buffer allocate(size_t bytes) {
  // The system may promise more than it has, and then kill the process that uses it.
  Buffer buffer = bytes < usable_memory() ? source(bytes) : Buffer();
  if (!buffer.storage()) {
    throw Failure{"ResourceExhaustedError", "cannot allocate " + std::to_string(bytes) + " bytes"};
  }
  handed_out.fetch_add(bytes, std::memory_order_relaxed);
  return buffer;
}

}  // namespace tapeflow
