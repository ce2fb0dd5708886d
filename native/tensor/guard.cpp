// Sanitizers cannot see into emitted kernels, but the processor can: with TAPEFLOW_GUARD=after or
// TAPEFLOW_GUARD=before, that end of every buffer touches a page that may not be read or written.
#include "tensor/guard.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <string_view>

#include "python.h"

namespace tapeflow {
namespace {

constexpr size_t kAlignment = 64;
// Only stores that bypass the cache need alignment, and no smaller buffer gets those. So a smaller
// one can end exactly at its guard.
constexpr size_t kAlignedFrom = 8 << 10;
constexpr int kUnset = 0xff;  // NaN as a float, so that reading what was never written shows.

struct Block : Storage {
  void* start;
};

Buffer own(void* start, size_t capacity, char* data, void (*destroy)(Storage*)) {
  auto* block = new Block;
  block->start = start, block->capacity = capacity, block->destroy = destroy;
  return Buffer(block, data);
}

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

template <bool kAtEnd>
Buffer between_guards(size_t bytes) {
  size_t page = sysconf(_SC_PAGESIZE), inside = round_up(bytes, page), total = inside + 2 * page;
  void* start = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return Buffer();
  char* first = static_cast<char*>(start) + page;
  size_t span = bytes < kAlignedFrom ? bytes : round_up(bytes, kAlignment);
  Buffer buffer = own(start, total, kAtEnd ? first + inside - span : first, [](Storage* storage) {
    auto* block = static_cast<Block*>(storage);
    munmap(block->start, block->capacity);
    delete block;
  });
  if (mprotect(first, inside, PROT_READ | PROT_WRITE)) return Buffer();
  std::memset(first, kUnset, inside);
  return buffer;
}

// A sanitizer knows the bounds and the lifetime of a block only if each comes from the system.
[[maybe_unused]] Buffer uncached(size_t bytes) {
  void* start;
  if (posix_memalign(&start, kAlignment, bytes)) return Buffer();
  return own(start, bytes + 1, static_cast<char*>(start), [](Storage* storage) {
    auto* block = static_cast<Block*>(storage);
    std::free(block->start);
    delete block;
  });
}

}  // namespace

Allocator checked_allocator() {
  const char* setting = std::getenv("TAPEFLOW_GUARD");
  std::string_view side = setting ? setting : "";
  if (side == "after") return between_guards<true>;
  if (side == "before") return between_guards<false>;
  if (!side.empty()) raise(PyExc_ValueError, "TAPEFLOW_GUARD must be 'before' or 'after'");
#ifdef TAPEFLOW_SANITIZE
  return uncached;
#else
  return nullptr;
#endif
}

}  // namespace tapeflow
