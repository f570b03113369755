// RUN: meshloom-opt %s -p compact-buffers --split-input-file | filecheck %s

// CHECK-LABEL: tir.func @blur
// CHECK-NEXT:  %t = tir.alloc : !tir.buffer<[3, m], f32>
// CHECK:       tir.store %{{.*}}, %t[mod(i, 3), j]
// CHECK:       tir.store %{{.*}}, %t[mod(r + 2, 3), j]
// CHECK:       tir.load %t[mod(k + r, 3), j]
tir.func @blur(%a: !tir.buffer<[n, m], f32>) -> (%b: !tir.buffer<[n, m], f32>) {
  %t = tir.alloc : !tir.buffer<[n + 2, m], f32>
  tir.block spatial(i: 2, j: m) {
    %v = tir.load %a[i, j]
    tir.store %v, %t[i, j]
  }
  tir.for (r: n) {
    tir.block spatial(j: m) {
      %v = tir.load %a[r + 2, j]
      tir.store %v, %t[r + 2, j]
    }
    tir.block spatial(j: m) reduce(k: 3) {
      %v = tir.load %t[r + k, j]
      tir.store sum %v, %b[r, j]
    }
  }
}
!result = !relax.tensor<[n, m], f32>
func.func @overlapping_iterations_keep_a_rolling_window(%a: !relax.tensor<[n, m], f32>) -> !result {
  %y = relax.call_tir @blur(%a) : !result
  func.return %y : !result
}

// -----

// CHECK-LABEL: tir.func @total
// CHECK-NEXT:  %sums = tir.alloc : !tir.buffer<[2], f32>
// CHECK:       tir.load %sums[mod(t + 1, 2)]
// CHECK:       arith.select
// CHECK:       tir.load %sums[1]
tir.func @total(%a: !tir.buffer<[8], f32>) -> (%b: !tir.buffer<[], f32>) {
  %sums = tir.alloc : !tir.buffer<[8], f32>
  tir.for (t: 8) {
    tir.block {
      %before = tir.load %sums[t - 1]
      %v = tir.load %a[t]
      %sum = arith.addf %before, %v : f32
      tir.store %sum, %sums[t]
    }
  }
  tir.block {
    %v = tir.load %sums[7]
    tir.store %v, %b[]
  }
}
!result = !relax.tensor<[], f32>
func.func @a_rolling_load_outside_the_buffer_stays_zero(%a: !relax.tensor<[8], f32>) -> !result {
  %y = relax.call_tir @total(%a) : !result
  func.return %y : !result
}

// -----

// CHECK-LABEL: tir.func @tiles
// CHECK-NEXT:  tir.for (tile: 4)
// CHECK-NEXT:  %t = tir.alloc : !tir.buffer<[6], f32>
// CHECK:       tir.load %t[i + k]
tir.func @tiles(%a: !tir.buffer<[18], f32>) -> (%b: !tir.buffer<[16], f32>) {
  %t = tir.alloc : !tir.buffer<[18], f32>
  tir.for (tile: 4) {
    tir.for (i: 6) {
      tir.block {
        %v = tir.load %a[4 * tile + i]
        tir.store %v, %t[4 * tile + i]
      }
    }
    tir.block spatial(i: 4) reduce(k: 3) {
      %v = tir.load %t[4 * tile + i + k]
      tir.store sum %v, %b[4 * tile + i]
    }
  }
}
!result = !relax.tensor<[16], f32>
func.func @tiles_that_fill_their_own_overlap_need_no_window(%a: !relax.tensor<[18], f32>) -> !result {
  %y = relax.call_tir @tiles(%a) : !result
  func.return %y : !result
}

// -----

// CHECK-LABEL: tir.func @delay
// CHECK-NEXT:  tir.for (row: n)
// CHECK-NEXT:  %t = tir.alloc : !tir.buffer<[1, 2], f32>
// CHECK-NEXT:  tir.for (j: 8)
tir.func @delay(%a: !tir.buffer<[n, 8], f32>) -> (%b: !tir.buffer<[n, 8], f32>) {
  %t = tir.alloc : !tir.buffer<[n, 8], f32>
  tir.for (row: n, j: 8) {
    tir.block {
      %v = tir.load %a[row, j]
      tir.store %v, %t[row, j]
    }
    tir.block {
      %v = tir.load %t[row, j - 1]
      tir.store %v, %b[row, j]
    }
  }
}
!result = !relax.tensor<[n, 8], f32>
func.func @a_loop_is_split_where_its_iterations_start_to_share(%a: !relax.tensor<[n, 8], f32>) -> !result {
  %y = relax.call_tir @delay(%a) : !result
  func.return %y : !result
}

// -----

// CHECK-LABEL: tir.func @lookup
// CHECK-NEXT:  %t = tir.alloc : !tir.buffer<[8], f32>
tir.func @lookup(%a: !tir.buffer<[8], f32>, %at: !tir.buffer<[8], i64>) -> (%b: !tir.buffer<[8], f32>) {
  %t = tir.alloc : !tir.buffer<[8], f32>
  tir.for (r: 8) {
    tir.block {
      %v = tir.load %a[r]
      tir.store %v, %t[r]
    }
    tir.block {
      %wanted = tir.load %at[r]
      %newest = tir.index r
      %i = arith.minsi %wanted, %newest : i64
      %v = tir.load %t[%i]
      tir.store %v, %b[r]
    }
  }
}
!result = !relax.tensor<[8], f32>
func.func @an_index_that_is_data_leaves_the_buffer_whole(%a: !relax.tensor<[8], f32>, %at: !relax.tensor<[8], i64>) -> !result {
  %y = relax.call_tir @lookup(%a, %at) : !result
  func.return %y : !result
}

// -----

// CHECK-LABEL: tir.func @copy
// CHECK-NEXT:  %t = tir.alloc : !tir.buffer<[n], f32>
tir.func @copy(%a: !tir.buffer<[n], f32>) -> (%b: !tir.buffer<[n], f32>) {
  %t = tir.alloc : !tir.buffer<[n], f32>
  tir.for (r: n) {
    tir.block {
      %v = tir.load %a[r]
      tir.store %v, %t[r]
    }
  }
  tir.block spatial(i: n) {
    %v = tir.load %t[i]
    tir.store %v, %b[i]
  }
}
!result = !relax.tensor<[n], f32>
func.func @what_is_read_after_the_loop_stays(%a: !relax.tensor<[n], f32>) -> !result {
  %y = relax.call_tir @copy(%a) : !result
  func.return %y : !result
}
