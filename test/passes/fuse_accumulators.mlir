// RUN: tegula opt -p fuse-accumulators,simplify

// CHECK-LABEL: @adds_into_the_dot
// CHECK-NEXT: %[[SUM:.*]] = tile.dot %arg0, %arg1, %arg2
// CHECK-NEXT: return %[[SUM]]
func.func @adds_into_the_dot(%a: tensor<4x8xf16>, %b: tensor<8x4xf16>, %acc: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %zero = arith.constant dense<0.0> : tensor<4x4xf32>
  %product = tile.dot %a, %b, %zero "ieee" : tensor<4x8xf16>, tensor<8x4xf16> -> tensor<4x4xf32>
  %sum = arith.addf %acc, %product : tensor<4x4xf32>
  return %sum : tensor<4x4xf32>
}

// CHECK-LABEL: @keeps_a_product_that_is_used_again
// CHECK: arith.addf
func.func @keeps_a_product_that_is_used_again(%a: tensor<4x4xf32>) -> (tensor<4x4xf32>, tensor<4x4xf32>) {
  %zero = arith.constant dense<0.0> : tensor<4x4xf32>
  %product = tile.dot %a, %a, %zero "ieee" : tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  %sum = arith.addf %a, %product : tensor<4x4xf32>
  return %sum, %product : tensor<4x4xf32>, tensor<4x4xf32>
}
