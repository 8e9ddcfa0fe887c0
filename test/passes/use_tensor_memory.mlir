// RUN: tegula opt -p use-tensor-memory,simplify

// The sum stays in tensor memory. Only a loop that never ran clears it.
// CHECK: %[[SUM:.*]] = tilegpu.alloc 1 : !tilegpu.tmem<tensor<64x32xf32>>
// CHECK-NOT: tilegpu.tmem_store
// CHECK: scf.for
// CHECK-NOT: tilegpu.tmem_
// CHECK: %[[ADDS:.*]] = arith.cmpi ne
// CHECK-NEXT: tilegpu.tc_mma {{.*}}, %[[SUM]], %[[ADDS]]
// CHECK-NOT: tilegpu.tmem_
// CHECK: scf.if
// CHECK-NEXT: tilegpu.tmem_store %[[SUM]]
// CHECK: tilegpu.tmem_load %[[SUM]]
// CHECK-NEXT: tile.store
module attributes {tilegpu.target = "cuda:sm_100"} {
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
  }
  tile.store %c, %end#1 : tensor<64x32x!tile.ptr<f32>>
  return
}
}
