// RUN: tegula opt -p simplify

// CHECK-LABEL: @undone_shapes
// CHECK-NEXT: return %arg0, %arg0, %arg1
func.func @undone_shapes(%x: tensor<4x6xf32>, %s: f32) -> (tensor<4x6xf32>, tensor<4x6xf32>, f32) {
  %turned = tile.permute %x {order = array<i64: 1, 0>} : tensor<4x6xf32> -> tensor<6x4xf32>
  %back = tile.permute %turned {order = array<i64: 1, 0>} : tensor<6x4xf32> -> tensor<4x6xf32>
  %flat = tile.reshape %x : tensor<4x6xf32> -> tensor<24xf32>
  %again = tile.reshape %flat : tensor<24xf32> -> tensor<4x6xf32>
  %one = tile.splat %s : f32 -> tensor<1xf32>
  %item = tile.item %one : tensor<1xf32> -> f32
  return %back, %again, %item : tensor<4x6xf32>, tensor<4x6xf32>, f32
}

// CHECK-LABEL: @adding_zero
// CHECK-NEXT: return %arg0
func.func @adding_zero(%p: tensor<2x3x!tile.ptr<f16>>) -> tensor<2x3x!tile.ptr<f16>> {
  %zero = arith.constant 0 : i32
  %row = tile.splat %zero : i32 -> tensor<3xi32>
  %wide = tile.expand_dims %row {axis = 0} : tensor<3xi32> -> tensor<1x3xi32>
  %all = tile.broadcast %wide : tensor<1x3xi32> -> tensor<2x3xi32>
  %moved = tile.addptr %p, %all : tensor<2x3x!tile.ptr<f16>>, tensor<2x3xi32>
  return %moved : tensor<2x3x!tile.ptr<f16>>
}

// CHECK-LABEL: @loads_merge_unless_volatile
// CHECK-COUNT-3: tile.load
// CHECK-NOT: tile.load
func.func @loads_merge_unless_volatile(%p: !tile.ptr<i32>) -> (i32, i32, i32, i32) {
  %a = tile.load %p : !tile.ptr<i32>
  %b = tile.load %p : !tile.ptr<i32>
  %c = tile.load %p {is_volatile} : !tile.ptr<i32>
  %d = tile.load %p {is_volatile} : !tile.ptr<i32>
  return %a, %b, %c, %d : i32, i32, i32, i32
}
