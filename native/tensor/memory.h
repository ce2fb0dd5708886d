// Shared storage for tensor data, and the caching allocator behind it. Needs no GIL.
#pragma once

#include <atomic>
#include <cstddef>
#include <utility>

namespace tapeflow {

struct Storage {
  // Tensors, exported buffers and running programs all count.
  std::atomic<long> shares{1};
  // Frees the storage when the last share goes.
  void (*destroy)(Storage*) = nullptr;
  // The size of the block if it came from `allocate`, and 0 if the memory is someone else's.
  size_t capacity = 0;
};

// One share of a storage, and a position in it.
class Buffer {
 public:
  Buffer() = default;
  // Takes over a share that the caller holds.
  Buffer(Storage* storage, char* data) : storage_(storage), data_(data) {}
  Buffer(const Buffer& other) : storage_(other.storage_), data_(other.data_) {
    if (storage_) storage_->shares.fetch_add(1, std::memory_order_relaxed);
  }
  Buffer(Buffer&& other) noexcept
      : storage_(std::exchange(other.storage_, nullptr)), data_(other.data_) {}
  Buffer& operator=(Buffer other) noexcept {
    std::swap(storage_, other.storage_);
    data_ = other.data_;
    return *this;
  }
  ~Buffer() {
    if (storage_ && storage_->shares.fetch_sub(1, std::memory_order_acq_rel) == 1) {
      storage_->destroy(storage_);
    }
  }

  char* data() const { return data_; }
  Storage* storage() const { return storage_; }
  void advance(ptrdiff_t bytes) { data_ += bytes; }
  // Whether a write would be seen by nobody else.
  bool exclusive() const {
    return storage_->capacity && storage_->shares.load(std::memory_order_acquire) == 1;
  }

 private:
  Storage* storage_ = nullptr;
  char* data_ = nullptr;
};

// Uninitialized memory aligned to 64 bytes. Throws Failure when there is none to be had.
Buffer allocate(size_t bytes);

// Scratch memory for one thread to keep, so that it stays in that thread's cache.
class Workspace {
 public:
  char* at_least(size_t bytes) {
    if (bytes > capacity_) {
      buffer_ = allocate(bytes);
      capacity_ = bytes;
    }
    return buffer_.data();
  }

 private:
  Buffer buffer_;
  size_t capacity_ = 0;
};

}  // namespace tapeflow
