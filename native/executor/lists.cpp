// The instructions that make, read and write lists.
#include "tensor/lists.h"

#include <optional>

#include "executor/control.h"

namespace tapeflow {
namespace {

// (name, places, last uses, result slots, type of the item, message): the operands start with a
// list and a position in it.
struct ItemAccess : Control {
  std::optional<ItemType> item;
  const char* out_of_range;

  explicit ItemAccess(PyObject* args) {
    PyObject *place_list, *flags, *target_list, *type;
    check(PyArg_ParseTuple(args, "OOOOs", &place_list, &flags, &target_list, &type, &out_of_range));
    read_site(place_list, flags, target_list);
    item.emplace(type);
  }

  int64_t position_in(const Buffer& scalar) const {
    int64_t position = load<int64_t>(scalar);
    if (position < 0 || position >> 31) throw Failure{"InvalidArgumentError", out_of_range};
    return position;
  }
};

struct GetItem : ItemAccess {
  using ItemAccess::ItemAccess;
  void run(Buffer* slots) const override {
    Buffer operands[2];
    take_operands(slots, operands);
    slots[targets[0]] = item->read(operands[0], position_in(operands[1]));
  }
};

// With no third operand, it leaves a hole.
struct PutItem : ItemAccess {
  using ItemAccess::ItemAccess;
  void run(Buffer* slots) const override {
    Buffer operands[3];
    take_operands(slots, operands);
    int64_t position = position_in(operands[1]);
    Buffer list = std::move(operands[0]);
    // The allocator refuses a size that the machine cannot hold, where a vector would not.
    if (size_t(position) > 2 * items_of(list).size() + 1024) allocate(2 * position * sizeof(Item));
    if (list.storage()->shares.load(std::memory_order_acquire) > 1) {
      Buffer copy = new_list();
      items_of(copy) = items_of(list);
      list = std::move(copy);
    }
    item->write(list, position, std::move(operands[2]));
    slots[targets[0]] = std::move(list);
  }
};

// ("empty_list", slot)
struct EmptyList : Instruction {
  long long target;
  explicit EmptyList(PyObject* args) { check(PyArg_ParseTuple(args, "L", &target)); }
  void run(Buffer* slots) const override { slots[target] = new_list(); }
};

// ("list_length", slot of the list, slot)
struct ListLength : Instruction {
  long long source, target;
  explicit ListLength(PyObject* args) { check(PyArg_ParseTuple(args, "LL", &source, &target)); }
  void run(Buffer* slots) const override {
    slots[target] = count_buffer(items_of(slots[source]).size());
  }
};

InstructionKind<GetItem> get_item_kind("get_item");
InstructionKind<PutItem> put_item_kind("put_item");
InstructionKind<EmptyList> empty_list_kind("empty_list");
InstructionKind<ListLength> list_length_kind("list_length");

}  // namespace
}  // namespace tapeflow
