// RUN: tegula opt -p show-plan

// CHECK-LABEL: @softmax
// CHECK: tile.arange 0 {cpu.fused = "it is index arithmetic"}
// CHECK: tile.load {{.*}}cpu.fused = "it is used once"
// CHECK: math.exp {{.*}}cpu.cost = 13 : i64, cpu.held = "it is costly and used twice", cpu.written_by_reduction
// CHECK: arith.divf {{.*}}cpu.fused = "it is used once"
func.func @softmax(%x: !tile.ptr<f32> {tile.alias_group = 1}, %y: !tile.ptr<f32> {tile.alias_group = 2}) {
  %steps = tile.arange 0 : tensor<64xi32>
  %xs = tile.splat %x : !tile.ptr<f32> -> tensor<64x!tile.ptr<f32>>
  %ys = tile.splat %y : !tile.ptr<f32> -> tensor<64x!tile.ptr<f32>>
  %p = tile.addptr %xs, %steps : tensor<64x!tile.ptr<f32>>, tensor<64xi32>
  %q = tile.addptr %ys, %steps : tensor<64x!tile.ptr<f32>>, tensor<64xi32>
  %row = tile.load %p : tensor<64x!tile.ptr<f32>>
  %powers = math.exp %row : tensor<64xf32>
  %sum = tile.reduce %powers {axis = 0} : tensor<64xf32> -> f32 {
  ^bb0(%a: f32, %b: f32):
    %both = arith.addf %a, %b : f32
    tile.yield %both : f32
  }
  %sums = tile.splat %sum : f32 -> tensor<64xf32>
  %shares = arith.divf %powers, %sums : tensor<64xf32>
  tile.store %q, %shares : tensor<64x!tile.ptr<f32>>
  return
}

// The first store goes to another array and shares the nest of the second, which writes each element where it was read.
// CHECK-LABEL: @separate_arrays
// CHECK: tile.load {{.*}}cpu.fused = "it is used once"
func.func @separate_arrays(%x: !tile.ptr<f32> {tile.alias_group = 1}, %y: !tile.ptr<f32> {tile.alias_group = 2}) {
  %steps = tile.arange 0 : tensor<64xi32>
  %xs = tile.splat %x : !tile.ptr<f32> -> tensor<64x!tile.ptr<f32>>
  %ys = tile.splat %y : !tile.ptr<f32> -> tensor<64x!tile.ptr<f32>>
  %p = tile.addptr %xs, %steps : tensor<64x!tile.ptr<f32>>, tensor<64xi32>
  %q = tile.addptr %ys, %steps : tensor<64x!tile.ptr<f32>>, tensor<64xi32>
  %row = tile.load %p : tensor<64x!tile.ptr<f32>>
  tile.store %q, %row : tensor<64x!tile.ptr<f32>>
  tile.store %p, %row : tensor<64x!tile.ptr<f32>>
  return
}

// CHECK-LABEL: @one_storage
// CHECK: tile.load {{.*}}cpu.held = "its memory may change before its last use"}
// CHECK: tile.load {{.*}}cpu.fused = "its store compares their addresses first"
func.func @one_storage(%x: !tile.ptr<f32> {tile.alias_group = 1}, %y: !tile.ptr<f32> {tile.alias_group = 1}) {
  %steps = tile.arange 0 : tensor<64xi32>
  %xs = tile.splat %x : !tile.ptr<f32> -> tensor<64x!tile.ptr<f32>>
  %ys = tile.splat %y : !tile.ptr<f32> -> tensor<64x!tile.ptr<f32>>
  %p = tile.addptr %xs, %steps : tensor<64x!tile.ptr<f32>>, tensor<64xi32>
  %q = tile.addptr %ys, %steps : tensor<64x!tile.ptr<f32>>, tensor<64xi32>
  %row = tile.load %p : tensor<64x!tile.ptr<f32>>
  %other = tile.load %q : tensor<64x!tile.ptr<f32>>
  tile.store %p, %other : tensor<64x!tile.ptr<f32>>
  tile.store %q, %row : tensor<64x!tile.ptr<f32>>
  return
}

// CHECK-LABEL: @barrier
// CHECK: tile.load {{.*}}cpu.held = "its memory may change before its last use"
func.func @barrier(%x: !tile.ptr<f32> {tile.alias_group = 1}, %y: !tile.ptr<f32> {tile.alias_group = 2}) {
  %steps = tile.arange 0 : tensor<64xi32>
  %xs = tile.splat %x : !tile.ptr<f32> -> tensor<64x!tile.ptr<f32>>
  %ys = tile.splat %y : !tile.ptr<f32> -> tensor<64x!tile.ptr<f32>>
  %p = tile.addptr %xs, %steps : tensor<64x!tile.ptr<f32>>, tensor<64xi32>
  %q = tile.addptr %ys, %steps : tensor<64x!tile.ptr<f32>>, tensor<64xi32>
  %row = tile.load %p : tensor<64x!tile.ptr<f32>>
  tile.barrier
  tile.store %q, %row : tensor<64x!tile.ptr<f32>>
  return
}

// CHECK-LABEL: @loop
// CHECK: math.sqrt {{.*}}cpu.held = "a loop would compute it in each iteration"
// CHECK: arith.mulf {{.*}}cpu.fused = "it is used once"
// CHECK: } {cpu.held = "an anchor makes it"}
func.func @loop(%x: tensor<64xf32>, %first: i32, %end: i32, %step: i32) -> tensor<64xf32> {
  %roots = math.sqrt %x : tensor<64xf32>
  %last = scf.for %i = %first to %end step %step iter_args(%power = %x) -> tensor<64xf32> : i32 {
    %next = arith.mulf %power, %roots : tensor<64xf32>
    scf.yield %next : tensor<64xf32>
  }
  return %last : tensor<64xf32>
}

// CHECK-LABEL: @broadcast
// CHECK: math.log {{.*}}cpu.held = "a broadcast would compute it many times"
// CHECK: tile.expand_dims {{.*}}cpu.fused = "it only renames axes"
// CHECK: arith.negf {{.*}}cpu.fused = "it is cheap to compute again"
func.func @broadcast(%x: tensor<64xf32>, %y: tensor<8x1xf32>) -> (tensor<8x64xf32>, tensor<8x64xf32>) {
  %logs = math.log %x : tensor<64xf32>
  %row = tile.expand_dims %logs {axis = 0} : tensor<64xf32> -> tensor<1x64xf32>
  %rows = tile.broadcast %row : tensor<1x64xf32> -> tensor<8x64xf32>
  %column = arith.negf %y : tensor<8x1xf32>
  %columns = tile.broadcast %column : tensor<8x1xf32> -> tensor<8x64xf32>
  return %rows, %columns : tensor<8x64xf32>, tensor<8x64xf32>
}

// CHECK-LABEL: @gather
// CHECK: arith.negf {{.*}}cpu.held = "a slice, gather or reshape reads it"
// CHECK: math.absi {{.*}}cpu.fused = "it is used once"
func.func @gather(%x: tensor<64xf32>, %signed: tensor<64xi32>) -> tensor<64xf32> {
  %table = arith.negf %x : tensor<64xf32>
  %indices = math.absi %signed : tensor<64xi32>
  %picked = tile.gather %table[%indices] {axis = 0} : tensor<64xf32>, tensor<64xi32> -> tensor<64xf32>
  return %picked : tensor<64xf32>
}
