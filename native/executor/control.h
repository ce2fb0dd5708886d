// What the instructions for loops, branches and lists share.
#pragma once

#include <cstring>

#include "executor/program.h"

namespace tapeflow {

template <class T>
T load(const Buffer& scalar) {
  T value;
  std::memcpy(&value, scalar.data(), sizeof value);
  return value;
}

inline Buffer count_buffer(int64_t count) {
  Buffer buffer = allocate(sizeof count);
  std::memcpy(buffer.data(), &count, sizeof count);
  return buffer;
}

// An instruction that may own its operands, and fills slots of its own.
struct Control : Instruction {
  std::vector<Place> places;
  std::vector<int64_t> last_use, targets;

  void read_site(PyObject* place_list, PyObject* flags, PyObject* target_list) {
    places = to_places(place_list);
    last_use = to_ints(flags);
    targets = to_ints(target_list);
  }

  // Empties the slots that nothing reads later, so that their buffers can be written in place.
  void take_operands(Buffer* slots, Buffer* operands) const {
    for (size_t i = 0; i < places.size(); ++i) operands[i] = places[i].share(slots);
    for (size_t i = 0; i < places.size(); ++i) {
      if (last_use[i]) slots[places[i].slot] = Buffer();
    }
  }
};

}  // namespace tapeflow
