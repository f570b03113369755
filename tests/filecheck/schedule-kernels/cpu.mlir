// RUN: meshloom-opt %s -p 'legalize-ops,fuse-kernels,schedule-kernels{target=cpu}' --split-input-file | filecheck %s

// Threads share the columns, and the weight is read where it lies.
// CHECK:       tir.grid (i1_tile: {{[0-9]+}}) prefetch
// CHECK-NOT:   %panels
// CHECK:       tir.load %b[
// CHECK-NEXT:  arith.mulf
// CHECK-NEXT:  tir.store sum
// CHECK-NOT:   tir.grid
// CHECK-LABEL: @gemv_streams_its_weight
func.func @gemv_streams_its_weight(%x: !relax.tensor<[2, 600], f32>, %w: !relax.tensor<[600, 300], f32>) -> !relax.tensor<[2, 300], f32> {
  %y = relax.matmul %x, %w : !relax.tensor<[2, 300], f32>
  func.return %y : !relax.tensor<[2, 300], f32>
}

// -----

// The rows are computed once, by a launch of their own. Each program packs its columns in panels.
// CHECK:       tir.grid
// CHECK:       math.tanh
// CHECK-NEXT:  tir.store %{{.*}}, %operand[
// CHECK:       tir.grid
// CHECK:       tir.load %weight[
// CHECK-NEXT:  tir.store %{{.*}}, %panels[
// CHECK:       tir.load %operand[
// CHECK-NEXT:  tir.load %panels[
// CHECK-NEXT:  arith.mulf
// CHECK-LABEL: @gemm_stages_its_operands
!t = !relax.tensor<[100, 300], f32>
func.func @gemm_stages_its_operands(%x: !t, %w: !relax.tensor<[300, 300], f32>) -> !t {
  %squashed = relax.tanh %x : !t
  %y = relax.linear %squashed, %w : !t
  func.return %y : !t
}

// -----

// Several tiles of rows share the panels, which a launch before them packs.
// CHECK:       tir.grid
// CHECK:       tir.load %weight[
// CHECK-NEXT:  tir.store %{{.*}}, %panels[
// CHECK:       tir.grid
// CHECK-NOT:   tir.load %weight[
// CHECK:       tir.load %panels[
// CHECK-LABEL: @tall_gemm_packs_its_panels_once
!t = !relax.tensor<[900, 300], f32>
func.func @tall_gemm_packs_its_panels_once(%x: !t, %w: !relax.tensor<[300, 300], f32>) -> !t {
  %y = relax.linear %x, %w : !t
  func.return %y : !t
}

// -----

// One tile of results would occupy one thread, so chunks of the depth run side by side.
// CHECK:       tir.grid (chunk_number: 4
// CHECK:       tir.store %{{.*}}, %chunks[chunk_number,
// CHECK:       tir.grid
// CHECK:       tir.load %chunks[
// CHECK-LABEL: @long_depth_is_split
func.func @long_depth_is_split(%a: !relax.tensor<[16, 16384], f32>, %b: !relax.tensor<[16384, 64], f32>) -> !relax.tensor<[16, 64], f32> {
  %y = relax.matmul %a, %b : !relax.tensor<[16, 64], f32>
  func.return %y : !relax.tensor<[16, 64], f32>
}

// -----

// In each tile of keys, only the run of queries that see one of them is computed.
// CHECK:       tir.for
// CHECK:       tir.load %mask[
// CHECK-NEXT:  tir.store max %{{.*}}, %any[
// CHECK:       tir.bind live_count
// CHECK:       tir.bind dead_count
// CHECK:       tir.block spatial({{.*}} - dead_count{{.*}}) reduce
// CHECK-LABEL: @mask_tensor_bounds_the_queries
!t = !relax.tensor<[2, 300, 16], f32>
func.func @mask_tensor_bounds_the_queries(%q: !t, %k: !t, %v: !t, %m: !relax.tensor<[300, 300], i1>) -> !t {
  %y = relax.attention %q, %k, %v, %m {scale = 0.25} : !t
  func.return %y : !t
}

// -----

// CHECK:       tir.grid {{.*}} if (1 <= n, n <= 1) prefetch
// CHECK:       tir.grid {{.*}} if (2 <= n, n <= {{[0-9]+}}) prefetch
// CHECK:       tir.grid {{.*}} if ({{[0-9]+}} <= n) early_results cost
// CHECK-LABEL: @dynamic_rows_get_buckets
!t = !relax.tensor<[n, 40], f32>
func.func @dynamic_rows_get_buckets(%x: !t, %w: !relax.tensor<[40, 40], f32>) -> !t {
  %y = relax.matmul %x, %w : !t
  func.return %y : !t
}

// -----

// The input is held with its padding and its channels last, and not once for each tap.
// CHECK:       %operand: !tir.buffer<[11, 11, 16], f32>
// CHECK:       tir.load %x[0, staged_2, staged_0 - 1, staged_1 - 1]
// CHECK:       tir.grid
// CHECK-NOT:   tir.load %x[
// CHECK:       tir.load %operand[
// CHECK-NEXT:  tir.load %panels[
// CHECK-LABEL: @convolution_pads_its_input_once
!y = !relax.tensor<[1, 32, 9, 9], f32>
func.func @convolution_pads_its_input_once(%x: !relax.tensor<[1, 16, 9, 9], f32>, %w: !relax.tensor<[32, 16, 3, 3], f32>) -> !y {
  %y = relax.convolution %x, %w {padding = [1, 1]} : !y
  func.return %y : !y
}

// -----

// One launch, which stops at the last key that its queries see, and holds no square of scores.
// CHECK-NOT:   300, 300]
// CHECK:       tir.grid {{.*}} reversed
// CHECK:       tir.bind visible_count
// CHECK-NEXT:  tir.for ({{.*}}visible_count
// CHECK:       tir.store max {{.*}} accumulate
// CHECK:       math.exp
// CHECK-NOT:   tir.grid
// CHECK-LABEL: @attention_takes_keys_in_tiles
!t = !relax.tensor<[2, 300, 16], f32>
func.func @attention_takes_keys_in_tiles(%q: !t, %k: !t, %v: !t) -> !t {
  %y = relax.attention %q, %k, %v {causal = true, scale = 0.25} : !t
  func.return %y : !t
}

// -----

// CHECK:       tir.grid (i0_tile: {{[0-9]+}})
// CHECK:       tir.store max
// CHECK:       math.exp
// CHECK-NEXT:  tir.store %{{.*}}, %kept[
// CHECK-NOT:   math.exp
// CHECK-NOT:   tir.grid
// CHECK-LABEL: @softmax_keeps_its_exponentials
!t = !relax.tensor<[100, 500], f32>
func.func @softmax_keeps_its_exponentials(%x: !t) -> !t {
  %y = relax.softmax %x {axis = 1} : !t
  func.return %y : !t
}

// -----

// CHECK:       tir.for
// CHECK:       tir.store sum %{{.*}}, %sum[
// CHECK:       arith.extf %{{.*}} : f32 to f64
// CHECK-NEXT:  tir.store sum %{{.*}}, %total[{{.*}}] accumulate
// CHECK-LABEL: @sum_of_unknown_length_is_finished_in_f64
func.func @sum_of_unknown_length_is_finished_in_f64(%x: !relax.tensor<[100, n], f32>) -> !relax.tensor<[100], f32> {
  %y = relax.sum %x {axes = [1]} : !relax.tensor<[100], f32>
  func.return %y : !relax.tensor<[100], f32>
}

// -----

// CHECK:       tir.grid (i0_tile: {{[0-9]+}}) cost(24000, 0) {
// CHECK:       tir.store {{.*}}, %carry
// CHECK-NEXT:  }
// CHECK-NEXT:  tir.for (t: 30)
// CHECK-NEXT:  tir.block spatial(i0:
// CHECK-LABEL: @threads_share_the_rows_of_a_scan
!t = !relax.tensor<[100, 30], f32>
func.func @threads_share_the_rows_of_a_scan(%x: !t) -> !t {
  %y = relax.cumsum %x {axis = 1} : !t
  func.return %y : !t
}

// -----

// Every row adds the same gathered elements, so a launch before them fetches those once.
// CHECK:       tir.grid
// CHECK:       tir.load %{{.*}}[%
// CHECK-NEXT:  tir.store %{{.*}}, %operand[
// CHECK:       tir.grid
// CHECK-NOT:   [%
// CHECK-LABEL: @rows_share_a_gather
!t = !relax.tensor<[500, 40], f32>
func.func @rows_share_a_gather(%x: !t, %table: !relax.tensor<[90], f32>, %ids: !relax.tensor<[40], i64>) -> !t {
  %picked = relax.take %table, %ids : !relax.tensor<[40], f32>
  %y = relax.add %x, %picked : !t
  func.return %y : !t
}
