#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>

namespace tegula::dispatch {

/// A vector of trivial values that allocates only past `Inline` of them.
template <typename T, size_t Inline> class InlineVector {
public:
  InlineVector() {}
  InlineVector(const InlineVector &) = delete;

  void push(const T &item) {
    if (count == capacity) [[unlikely]]
      grow();
    items[count++] = item;
  }
  void clear() { count = 0; }
  size_t size() const { return count; }
  T &operator[](size_t index) { return items[index]; }
  const T &operator[](size_t index) const { return items[index]; }
  T *begin() const { return items; }
  T *end() const { return items + count; }

private:
  void grow() {
    auto larger = std::make_unique<T[]>(capacity *= 2);
    std::copy(items, items + count, larger.get());
    heap = std::move(larger);
    items = heap.get();
  }

  T local[Inline];
  std::unique_ptr<T[]> heap;
  T *items = local;
  size_t count = 0, capacity = Inline;
};

} // namespace tegula::dispatch
