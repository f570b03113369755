// RUN: meshloom-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

// CHECK: a kernel needs one or more outputs, each named once
tir.func @no_outputs(%s: f32) -> () {
}

// -----

// CHECK: outputs are buffers
tir.func @scalar_output() -> (%s: f32) {
}

// -----

// CHECK: a kernel takes buffers and scalars, not index
tir.func @parameter_type(%s: index) -> (%b: !tir.buffer<[4], f32>) {
}

// -----

// CHECK: %b is never written
tir.func @unwritten_output(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
}

// -----

// CHECK: %t is never written
tir.func @unwritten_scratch(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  %t = tir.alloc : !tir.buffer<[4], f32>
  tir.block spatial(i: 4) {
    %v = tir.load %t[i]
    tir.store %v, %b[i]
  }
}

// -----

// CHECK: %a is an input, and cannot be written
tir.func @written_input(%a: !tir.buffer<[4], f32>, %s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) { tir.store %s, %a[i] }
}

// -----

// CHECK: a variable is named twice
tir.func @shadowed_variable(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.for (i: 2) {
    tir.block spatial(i: 4) { tir.store %s, %b[i] }
  }
}

// -----

// CHECK: an extent uses its own axes
tir.func @triangular_block(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) reduce(k: i) { tir.store sum %s, %b[i] }
}

// -----

// CHECK: the shape of a buffer cannot depend on a loop
tir.func @growing_scratch(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.for (t: 4) { %t = tir.alloc : !tir.buffer<[t], f32> }
}

// -----

// CHECK: tir.grid must be outermost
tir.func @nested_grid(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.for (t: 4) { tir.grid (p: 2) {} }
}

// -----

// CHECK: warps is a power of two
tir.func @warps(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.grid (p: 2) warps 3 {}
}

// -----

// CHECK: tir.bind reads an i32 or i64 buffer of rank 0
tir.func @bind_of_a_vector(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.bind n: 4 = %b
}

// -----

// CHECK: math.exp must be inside a tir.block
tir.func @loose_scalar(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  %e = math.exp %s : f32
}

// -----

// CHECK: a tir.block must end with a tir.store
tir.func @no_store(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) { %e = math.exp %s : f32 }
}

// -----

// CHECK: a tir.block has only one tir.store
tir.func @two_stores(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) {
    tir.store %s, %b[i]
    tir.store %s, %b[i]
  }
}

// -----

// CHECK: expected a buffer
tir.func @load_of_a_scalar(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.block { %v = tir.load %s[] }
}

// -----

// CHECK: %b has rank 1, not 2
tir.func @rank(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) { tir.store %s, %b[i, 0] }
}

// -----

// CHECK: an index into %b must be i32 or i64
tir.func @float_index(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.block { tir.store %s, %b[%s] }
}

// -----

// CHECK: %b holds f32, not i64
tir.func @stored_type(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) {
    %n = tir.index i
    tir.store %n, %b[i]
  }
}

// -----

// CHECK: math.atan on f32 is not supported in a kernel
tir.func @unsupported_op(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) {
    %v = math.atan %s : f32
    tir.store %v, %b[i]
  }
}

// -----

// CHECK: arith.cmpf ult on f32 is not supported
tir.func @unsupported_predicate(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) {
    %v = arith.cmpf ult, %s, %s : f32
    tir.store %s, %b[i]
  }
}

// -----

// CHECK: the store must say how it combines
tir.func @no_combiner(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.block reduce(k: 4) { tir.store %s, %b[0] }
}

// -----

// CHECK: %b holds f32, not f64
tir.func @scatter_add(%s: f64, %at: i32) -> (%b: !tir.buffer<[4], f32>) {
  tir.block { tir.store sum %s, %b[%at] accumulate }
}

// -----

// CHECK: the store to %b ignores the spatial axis i
tir.func @points_collide(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) { tir.store %s, %b[0] }
}

// -----

// CHECK: the store to %b uses the reduction axis k
tir.func @reduction_axis_in_store(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.block reduce(k: 4) { tir.store sum %s, %b[k] }
}

// -----

// CHECK: a block reads %b where another of its points writes; use tir.for
tir.func @points_race(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) {
    %v = tir.load %b[i - 1]
    tir.store %v, %b[i]
  }
}

// -----

// CHECK: a kernel with a tir.grid does all work in grids
tir.func @block_beside_a_grid(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.grid (p: 3) { tir.block { tir.store %s, %b[p] } }
  tir.block { tir.store %s, %b[3] }
}

// -----

// CHECK: a joined tir.grid follows one with the same conditions, warps and stages
tir.func @joined_to_another_launch(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  tir.grid (p: 3) warps 8 { tir.block { tir.store %s, %b[p] } }
  tir.grid () joined { tir.block { tir.store %s, %b[3] } }
}

// -----

// CHECK: t must name an axis of the block
tir.func @vectorized_loop(%s: f32) -> (%b: !tir.buffer<[4, n], f32>) {
  tir.for (t: 4) {
    tir.block spatial(i: 4) vectorize(t: 4) { tir.store %s, %b[i, t] }
  }
}

// -----

// CHECK: i must name an axis of the block
tir.func @axis_unrolled_twice(%s: f32) -> (%b: !tir.buffer<[4, n], f32>) {
  tir.block spatial(i: 4, j: n) unroll(i: 2, i: 2) { tir.store %s, %b[i, j] }
}

// -----

// CHECK: the count for i must be a positive number
tir.func @unrolled_by_zero(%s: f32) -> (%b: !tir.buffer<[4, n], f32>) {
  tir.block spatial(i: 4, j: n) unroll(i: 0) { tir.store %s, %b[i, j] }
}

// -----

// CHECK: the count for i must be a positive number
tir.func @unrolled_by_a_symbol(%s: f32) -> (%b: !tir.buffer<[4, n], f32>) {
  tir.block spatial(i: 4, j: n) unroll(i: n) { tir.store %s, %b[i, j] }
}

// -----

// CHECK: one axis can have 2, 4, 8 or 16 lanes
tir.func @odd_lanes(%s: f32) -> (%b: !tir.buffer<[4, n], f32>) {
  tir.block spatial(i: 4, j: n) vectorize(i: 3) { tir.store %s, %b[i, j] }
}

// -----

// CHECK: one axis can have 2, 4, 8 or 16 lanes
tir.func @two_vector_axes(%s: f32) -> (%b: !tir.buffer<[4, n], f32>) {
  tir.block spatial(i: 4, j: n) vectorize(i: 2, j: 2) { tir.store %s, %b[i, j] }
}

// -----

// CHECK: a block can be unrolled 256 times in all
tir.func @unrolled_too_far(%s: f32) -> (%b: !tir.buffer<[4, n], f32>) {
  tir.block spatial(i: 4, j: n) unroll(i: 32, j: 32) { tir.store %s, %b[i, j] }
}
