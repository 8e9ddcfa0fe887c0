// RUN: tegula opt -p expand-sorts,expand-scaled-dots

// CHECK-LABEL: @sorts_in_a_loop
// CHECK-NOT: tile.sort
// CHECK: scf.while
// CHECK: tile.gather
// CHECK: arith.minui
// CHECK: arith.maxui
func.func @sorts_in_a_loop(%x: tensor<4x100xi32>) -> tensor<4x100xi32> {
  %0 = tile.sort %x {axis = 1, is_unsigned = true} : tensor<4x100xi32> -> tensor<4x100xi32>
  return %0 : tensor<4x100xi32>
}

// CHECK-LABEL: @picks_a_few_one_by_one
// CHECK: scf.while
// CHECK-NOT: tile.gather
// CHECK: tile.reduce
// CHECK-NOT: tile.gather
// CHECK: return
func.func @picks_a_few_one_by_one(%x: tensor<128xf32>) -> tensor<4xf32> {
  %0 = tile.topk %x {axis = 0, descending = true} : tensor<128xf32> -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// CHECK-LABEL: @sorts_to_keep_many
// CHECK: tile.gather
// CHECK: tile.slice
func.func @sorts_to_keep_many(%x: tensor<128xf16>) -> tensor<100xf16> {
  %0 = tile.topk %x {axis = 0} : tensor<128xf16> -> tensor<100xf16>
  return %0 : tensor<100xf16>
}

// CHECK-LABEL: @guards_against_extreme_scales
// CHECK-NOT: tile.dot_scaled
// CHECK: scf.if
// CHECK: arith.mulf {{.*}} : tensor<16x16xf64>
// CHECK: else
// CHECK: tile.dot {{.*}} : tensor<16x64xbf16>, tensor<64x16xbf16>
func.func @guards_against_extreme_scales(%a: tensor<16x32xi8>, %b: tensor<64x16xf8E5M2>, %s: tensor<16x2xi8>,
                                         %c: tensor<16x16xf32>) -> tensor<16x16xf32> {
  %0 = tile.dot_scaled %a by %s, %b by %s, %c {a_packed_axis = 1}
      : tensor<16x32xi8> by tensor<16x2xi8>, tensor<64x16xf8E5M2> by tensor<16x2xi8> -> tensor<16x16xf32>
  return %0 : tensor<16x16xf32>
}

// CHECK-LABEL: @is_a_plain_dot_without_scales
// CHECK-NEXT: %[[DOT:.*]] = tile.dot %arg0, %arg0, %arg1 "ieee" : tensor<16x16xf16>
// CHECK-NEXT: return %[[DOT]]
func.func @is_a_plain_dot_without_scales(%a: tensor<16x16xf16>, %c: tensor<16x16xf32>) -> tensor<16x16xf32> {
  %one = arith.constant dense<127> : tensor<16x1xi8>
  %0 = tile.dot_scaled %a by %one, %a by %one, %c
      : tensor<16x16xf16> by tensor<16x1xi8>, tensor<16x16xf16> by tensor<16x1xi8> -> tensor<16x16xf32>
  return %0 : tensor<16x16xf32>
}
