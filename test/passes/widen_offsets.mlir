// RUN: tegula opt -p widen-offsets,insert-checks,simplify

// CHECK-LABEL: @only_the_address_is_wide
// CHECK: %[[WIDE:.*]] = arith.muli {{.*}} : i64
// CHECK: %[[NARROW:.*]] = arith.muli %arg1, %arg2 : i32
// CHECK: %[[P:.*]] = tile.addptr %arg0, %[[WIDE]]
// CHECK: tile.store %[[P]], %[[NARROW]]
// CHECK: %[[WRAPS:.*]] = arith.addi %arg1, %arg2 : i32
// CHECK: tile.addptr %arg0, %[[WRAPS]]
func.func @only_the_address_is_wide(%x: !tile.ptr<i32> {tile.large = true}, %row: i32, %stride: i32) {
  %offset = arith.muli %row, %stride {tile.signed = true} : i32
  %p = tile.addptr %x, %offset : !tile.ptr<i32>, i32
  tile.store %p, %offset : !tile.ptr<i32>
  %unmarked = arith.addi %row, %stride : i32
  %q = tile.addptr %x, %unmarked : !tile.ptr<i32>, i32
  tile.store %q, %row : !tile.ptr<i32>
  return
}
