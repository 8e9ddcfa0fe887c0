// RUN: tegula opt -p expand-views

// CHECK-LABEL: @masks_only_the_checked_axis
// CHECK-NOT: tile.make_view
// CHECK: arith.cmpi slt, {{.*}} : tensor<8xi32>
// CHECK: arith.cmpi sge
// CHECK-NOT: arith.cmpi
// CHECK: %[[X:.*]] = tile.load {{.*}} if {{.*}} else {{.*}} : tensor<4x8x!tile.ptr<f32>>
// CHECK: tile.store %{{[0-9]+}}, %[[X]] : tensor<4x8x!tile.ptr<f32>>
func.func @masks_only_the_checked_axis(%base: !tile.ptr<f32>, %n: i32, %stride: i64, %at: i32) {
  %one = arith.constant 1 : i64
  %size = arith.extsi %n : i32 to i64
  %view = tile.make_view %base sizes [%size, %size] strides [%stride, %one] : !tile.ptr<f32> -> !tile.view<tensor<4x8xf32>>
  %x = tile.view_load %view[%at, %at] {checked = array<i64: 1>, padding = "zero"} : !tile.view<tensor<4x8xf32>> -> tensor<4x8xf32>
  tile.view_store %view[%at, %n], %x {checked = array<i64>} : !tile.view<tensor<4x8xf32>>, tensor<4x8xf32>
  return
}
