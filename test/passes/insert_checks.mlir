// RUN: tegula opt -p insert-checks

// CHECK-LABEL: @checks_come_first
// CHECK-NOT: tile.debug
// CHECK: tile.assert {{.*}} "integer division by zero"
// CHECK-NEXT: arith.divui
// CHECK-NEXT: arith.addi
// CHECK: tile.assert {{.*}} "int32 overflow in `-`"
// CHECK-NEXT: arith.subi %{{.*}}, %arg1 : i32
// CHECK: tile.assert {{.*}} "out-of-bounds store to `x` at element" {{.*}} detail
// CHECK-NEXT: tile.store
func.func @checks_come_first(%x: !tile.ptr<i32> {tile.name = "x"}, %n: i32, %low: i64 {tile.name = "$bounds[0]"},
                             %high: i64 {tile.name = "$bounds[1]"}) attributes {tile.debug = true} {
  %quotient = arith.divui %n, %n : i32
  %wraps = arith.addi %quotient, %n : i32
  %difference = arith.subi %wraps, %n {tile.signed = true} : i32
  tile.store %x, %difference : !tile.ptr<i32>
  return
}
