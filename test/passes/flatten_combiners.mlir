// RUN: tegula opt -p flatten-combiners

// CHECK: tile.reduce
// CHECK-NOT: scf.if
// CHECK: %[[SUM:.*]] = arith.addi
// CHECK: %[[CHOSEN:.*]] = arith.select %{{.*}}, %[[SUM]], %arg2
// CHECK: tile.yield %[[CHOSEN]]
func.func @branching(%x: tensor<8xi32>) -> i32 {
  %result = tile.reduce %x {axis = 0} : tensor<8xi32> -> i32 {
  ^bb0(%a: i32, %b: i32):
    %less = arith.cmpi slt, %a, %b : i32
    %chosen = scf.if %less -> i32 {
      %sum = arith.addi %a, %b : i32
      scf.yield %sum : i32
    } else {
      scf.yield %b : i32
    }
    tile.yield %chosen : i32
  }
  return %result : i32
}
