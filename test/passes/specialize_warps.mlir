// RUN: tegula opt -p choose-roles,stage-operands,specialize-warps,simplify

// The consumer gives a slot back one iteration late, since its last dot stays in flight.
// CHECK: tilegpu.partition
// CHECK: scf.for
// CHECK-NOT: tilegpu.copy
// CHECK: tilegpu.mbarrier_wait
// CHECK: tilegpu.wgmma
// CHECK-NEXT: tilegpu.wait_dots 1
// CHECK: tilegpu.mbarrier_arrive {{.*}}by = "warps"
// CHECK: tile.store
// CHECK: tilegpu.partition
// CHECK: scf.for
// CHECK: tilegpu.mbarrier_wait {{.*}}freeing
// CHECK-COUNT-2: tilegpu.copy
// CHECK: tilegpu.mbarrier_arrive {{.*}}by = "copies"
// CHECK-NOT: tilegpu.wgmma
module attributes {tilegpu.target = "cuda:sm_90"} {
func.func @product(%base: !tile.ptr<f16>, %out: !tile.ptr<f32>, %n: i32) {
  %a = tile.splat %base : !tile.ptr<f16> -> tensor<64x32x!tile.ptr<f16>>
  %b = tile.splat %base : !tile.ptr<f16> -> tensor<32x32x!tile.ptr<f16>>
  %c = tile.splat %out : !tile.ptr<f32> -> tensor<64x32x!tile.ptr<f32>>
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %step = arith.constant dense<32> : tensor<64x32xi32>
  %start = arith.constant dense<0.0> : tensor<64x32xf32>
  %end:2 = scf.for %i = %zero to %n step %one iter_args(%p = %a, %sum = %start)
      -> (tensor<64x32x!tile.ptr<f16>>, tensor<64x32xf32>) : i32 {
    %x = tile.load %p {tilegpu.vector = array<i64: 1, 8>} : tensor<64x32x!tile.ptr<f16>>
    %y = tile.load %b {tilegpu.vector = array<i64: 1, 8>} : tensor<32x32x!tile.ptr<f16>>
    %more = tile.dot %x, %y, %sum "ieee" : tensor<64x32xf16>, tensor<32x32xf16> -> tensor<64x32xf32>
    %next = tile.addptr %p, %step : tensor<64x32x!tile.ptr<f16>>, tensor<64x32xi32>
    scf.yield %next, %more : tensor<64x32x!tile.ptr<f16>>, tensor<64x32xf32>
  } {tile.warp_specialize}
  tile.store %c, %end#1 : tensor<64x32x!tile.ptr<f32>>
  return
}
}
