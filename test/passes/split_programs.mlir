// RUN: tegula opt -p split-programs,simplify

// The dot is cut along M. Its left operand is split, and both blocks load the right one alike.
// CHECK: tilegpu.num_ctas = 2
// CHECK: [[BLOCK:%[0-9]+]] = tilegpu.block_id 2
// CHECK: arith.muli [[BLOCK]], %c128_i32
// CHECK: tile.view_load {{.*}} -> tensor<128x32xf16>
// CHECK: tile.view_load {{.*}}tilegpu.replicated{{.*}} -> tensor<32x64xf16>
// CHECK: tile.dot {{.*}} -> tensor<128x64xf32>
// Each block sums its own rows, and only their total needs the other's.
// CHECK: tile.reduce {{.*}} -> tensor<128xf32>
// CHECK: tile.reduce {{.*}} -> f32
// CHECK: [[PARTS:%[0-9]+]]:2 = tilegpu.collect
// CHECK-NEXT: arith.addf [[PARTS]]#0, [[PARTS]]#1
// The store may overwrite what the other block has yet to load, and happens once.
// CHECK-NEXT: tilegpu.sync {cluster = "all"}
// CHECK: scf.if
// CHECK-NEXT: tile.store
!left = !tile.view<tensor<256x32xf16>>
!right = !tile.view<tensor<32x64xf16>>
module attributes {tilegpu.target = "cuda:sm_90", tilegpu.num_ctas = 2} {
func.func @total(%x: !tile.ptr<f16>, %out: !tile.ptr<f32>, %n: i64, %i: i32) {
  %zero = arith.constant dense<0.0> : tensor<256x64xf32>
  %left = tile.make_view %x sizes [%n, %n] strides [%n, %n] {aligned} : !tile.ptr<f16> -> !left
  %right = tile.make_view %x sizes [%n, %n] strides [%n, %n] {aligned} : !tile.ptr<f16> -> !right
  %a = tile.view_load %left[%i, %i] {checked = array<i64: 0, 1>, padding = "zero"} : !left -> tensor<256x32xf16>
  %b = tile.view_load %right[%i, %i] {checked = array<i64: 0, 1>, padding = "zero"} : !right -> tensor<32x64xf16>
  %c = tile.dot %a, %b, %zero "ieee" : tensor<256x32xf16>, tensor<32x64xf16> -> tensor<256x64xf32>
  %rows = tile.reduce %c {axis = 1} : tensor<256x64xf32> -> tensor<256xf32> {
  ^body(%p: f32, %q: f32):
    %r = arith.addf %p, %q : f32
    tile.yield %r : f32
  }
  %sum = tile.reduce %rows {axis = 0} : tensor<256xf32> -> f32 {
  ^body(%p: f32, %q: f32):
    %r = arith.addf %p, %q : f32
    tile.yield %r : f32
  }
  tile.store %out, %sum : !tile.ptr<f32>
  return
}
}
