// RUN: tegula opt -p reduce-early

// CHECK-LABEL: @running_sums
// CHECK: scf.for {{.*}} -> (f32, tensor<128xf32>)
// CHECK: tile.reduce
// CHECK: scf.yield
// The second tile is stored too, so it stays whole.
// CHECK: tile.reduce
// CHECK-NOT: tile.reduce
func.func @running_sums(%x: !tile.ptr<f32>, %n: i32) {
  %first = arith.constant 0 : i32
  %step = arith.constant 128 : i32
  %zeros = arith.constant dense<0.0> : tensor<128xf32>
  %p = tile.splat %x : !tile.ptr<f32> -> tensor<128x!tile.ptr<f32>>
  %sums:2 = scf.for %i = %first to %n step %step iter_args(%a = %zeros, %b = %zeros) -> (tensor<128xf32>, tensor<128xf32>) : i32 {
    %row = tile.load %p : tensor<128x!tile.ptr<f32>>
    %next_a = arith.addf %a, %row : tensor<128xf32>
    %next_b = arith.addf %b, %row : tensor<128xf32>
    scf.yield %next_a, %next_b : tensor<128xf32>, tensor<128xf32>
  }
  %one = tile.reduce %sums#0 {axis = 0} : tensor<128xf32> -> f32 {
  ^bb0(%a: f32, %b: f32):
    %both = arith.addf %a, %b : f32
    tile.yield %both : f32
  }
  %other = tile.reduce %sums#1 {axis = 0} : tensor<128xf32> -> f32 {
  ^bb0(%a: f32, %b: f32):
    %both = arith.addf %a, %b : f32
    tile.yield %both : f32
  }
  %total = arith.addf %one, %other : f32
  tile.store %x, %total : !tile.ptr<f32>
  tile.store %p, %sums#1 : tensor<128x!tile.ptr<f32>>
  return
}
