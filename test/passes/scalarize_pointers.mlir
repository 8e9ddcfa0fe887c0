// RUN: tegula opt -p scalarize-pointers,simplify

// CHECK-LABEL: @nested
// CHECK: scf.for {{.*}} -> (i64)
// CHECK: scf.for {{.*}} -> (i64)
// CHECK: tile.store
func.func @nested(%start: tensor<8x!tile.ptr<f32>>, %x: tensor<8xf32>, %n: i32, %stride: i32) {
  %one = arith.constant 1 : i32
  %step = tile.splat %stride : i32 -> tensor<8xi32>
  %end = scf.for %i = %one to %n step %one iter_args(%p = %start) -> tensor<8x!tile.ptr<f32>> : i32 {
    %row = scf.for %j = %one to %n step %one iter_args(%q = %p) -> tensor<8x!tile.ptr<f32>> : i32 {
      tile.store %q, %x : tensor<8x!tile.ptr<f32>>
      %next = tile.addptr %q, %step : tensor<8x!tile.ptr<f32>>, tensor<8xi32>
      scf.yield %next : tensor<8x!tile.ptr<f32>>
    }
    scf.yield %row : tensor<8x!tile.ptr<f32>>
  }
  return
}

// CHECK-LABEL: @lanes_move_apart
// CHECK: scf.for {{.*}} -> (tensor<8x!tile.ptr<f32>>)
func.func @lanes_move_apart(%start: tensor<8x!tile.ptr<f32>>, %x: tensor<8xf32>, %n: i32, %step: tensor<8xi32>) {
  %one = arith.constant 1 : i32
  %end = scf.for %i = %one to %n step %one iter_args(%p = %start) -> tensor<8x!tile.ptr<f32>> : i32 {
    tile.store %p, %x : tensor<8x!tile.ptr<f32>>
    %next = tile.addptr %p, %step : tensor<8x!tile.ptr<f32>>, tensor<8xi32>
    scf.yield %next : tensor<8x!tile.ptr<f32>>
  }
  return
}
