// Runs a program once for each tile of a batch. See compiler/schedule/tiling.py.
#include "executor/pool.h"
#include "executor/program.h"

namespace tapeflow {
namespace {

// ("tiles", places, bytes between positions for each, parts), where a part is (program, arena
// bytes, positions in a tile, tiles). A program takes the places, moved to its tile, and then its
// arena.
class Tiles : public Instruction {
 public:
  explicit Tiles(PyObject* args) {
    PyObject *places, *strides, *parts;
    check(PyArg_ParseTuple(args, "OOO", &places, &strides, &parts));
    places_ = to_places(places);
    strides_ = to_ints(strides);
    int64_t first = 0;
    for (const Ref& part : to_refs(parts)) {
      PyObject* program;
      long long arena_bytes, size, count;
      check(PyArg_ParseTuple(part.get(), "OLLL", &program, &arena_bytes, &size, &count));
      for (; count > 0; --count, first += size) {
        tiles_.push_back({&as_program(program), arena_bytes, first});
      }
    }
  }

  void run(Buffer* slots) const override {
    parallel_for(tiles_.size(), true, [&](int64_t task) {
      static thread_local Workspace arena;
      const Tile& tile = tiles_[task];
      // These take no share of the storage: threads would fight over its count.
      Scratch<Buffer, 32> inputs(places_.size() + 1);
      for (size_t i = 0; i < places_.size(); ++i) {
        inputs[i] = Buffer(nullptr, places_[i].in(slots) + tile.first * strides_[i]);
      }
      inputs[places_.size()] = Buffer(nullptr, arena.at_least(tile.arena_bytes));
      tile.program->run(inputs.data(), nullptr);
    });
  }

 private:
  struct Tile {
    const Program* program;
    int64_t arena_bytes, first;
  };

  std::vector<Place> places_;
  std::vector<int64_t> strides_;
  std::vector<Tile> tiles_;
};

InstructionKind<Tiles> tiles_kind("tiles");

}  // namespace
}  // namespace tapeflow
