"""The op-by-op reference is right, and no right program parts from it anywhere."""

import numpy as np
import pytest
from random_graphs import draw

import meshloom as ml
from meshloom.dialects.text.module import parse
from meshloom.driver.reference.evaluator import Evaluator
from meshloom.runtime.weights.checkpoint import ArrayWeights


@pytest.mark.filterwarnings("ignore:nothing is sharded")
@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    graph, results, sharding = draw(seed, annotates=True)
    module, inputs = graph.module(*results), tuple(graph.inputs.values())
    outputs = Evaluator(module, ArrayWeights(graph.weights), wide=True).call(inputs)
    for result, output in zip(results, outputs, strict=True):
        np.testing.assert_allclose(output, result.array, rtol=2e-4, atol=2e-4)
    verdict = ml.verify(module, inputs, weights=graph.weights, tolerance=1e-3, **sharding)
    assert verdict and max(verdict.modules.values(), default=0) < 1e-3, str(verdict)


# Each worker's total reaches the others, which add up those of the workers before them.
OFFSETS = """
tir.func @total(%x: !tir.buffer<[k], f32>) -> (%total: !tir.buffer<[1], f32>) {
  tir.block reduce(r: k) {
    %v = tir.load %x[r]
    tir.store sum %v, %total[0]
  }
}
tir.func @offset(%sums: !tir.buffer<[1], f32>, %totals: !tir.buffer<[3, 1], f32>) -> (%sums) {
  tir.block reduce(w: rank(tp, 3)) {
    %v = tir.load %totals[w, 0]
    tir.store sum %v, %sums[0] accumulate
  }
}
!x = !dist.tensor<[n], f32, mesh<tp=3>, "S[0]">
!each = !dist.tensor<[3], f32, mesh<tp=3>, "S[0]">
func.func @main(%x: !x, %sums: !each {relax.state = "sums"}) -> !each {
  %own = relax.call_tir_local_view @total(%x) : !each
  %all = ccl.all_gather %own along "tp" : !dist.tensor<[3, 1], f32, mesh<tp=3>, "R">
  %new = relax.call_tir_local_view @offset(%sums, %all) in_place [0] : !each
  func.return %new : !each
}
"""


def test_what_is_written_for_the_mesh_runs_on_pieces():
    evaluator, x = Evaluator(parse(OFFSETS), ArrayWeights({}), wide=True), np.arange(7, dtype="f4")
    for calls in 1, 2:
        np.testing.assert_equal(evaluator.call([x]), [calls * np.array([0, 3, 10])])
    verdict = ml.verify(parse(OFFSETS))
    assert verdict and list(verdict.modules) == ["%own", "%all", "%new"] and len(verdict.notes) == 2
