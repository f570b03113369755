import itertools

import pytest

from meshloom import Error, Mesh
from meshloom.core.layout import place
from meshloom.core.placement import parse_placement
from meshloom.core.sizes import evaluate


def held(length, mesh, text):
    layout = place((length,), mesh, parse_placement(text))
    workers = map(mesh.rank_values, range(mesh.size))
    return [[i for part in layout.ranges(values)[0] for i in part] for values in workers]


def test_pieces():
    assert held(5, Mesh(tp=2), "S[0]") == [[0, 1, 2], [3, 4]]
    assert held(2, Mesh(tp=3), "S[0]") == [[0], [1], []]
    assert held(6, Mesh(tp=2), "S[0: ~3 x 2]") == [[0, 1, 2, 3], [2, 3, 4, 5]]
    assert held(8, Mesh(tp=2), "S[0: 2 times 4]") == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert held(6, Mesh(tp=2), "S[0: 4 | 1 x 2]") == [[0, 1, 4, 5], [2, 3, 4, 5]]


def test_cuts_on_two_axes_nest():
    for length in range(2, 14):
        both, outer = (held(length, Mesh(a=2, b=3), text) for text in ("S[0], S[0]", "S[0], R"))
        assert list(itertools.chain(*both[:3])) == outer[0]


def test_local_shapes_count_the_elements_held():
    for count, workers, shared in itertools.product(range(1, 10), range(1, 6), ("", "~")):
        mesh, text = Mesh(tp=workers), f"S[0: {shared}{count} x 2]"
        (size,) = place((2 * count,), mesh, parse_placement(text)).local_shape
        sizes = [evaluate(size, mesh.rank_values(worker)) for worker in range(workers)]
        assert sizes == list(map(len, held(2 * count, mesh, text)))


@pytest.mark.parametrize(
    ("length", "written", "canonical"),
    [
        (512, "S[0: 8 x 64]", "S[0]"),
        (512, " s[ 0 : ~8x64 ] ", "S[0]"),
        (64, "S[0: 1 x 64]", "R"),
        (12, "S[0: 3 x 2 | 0 | 3 x 2]", "S[0: 2 times 3 x 2]"),
        (7, "S[0: 1 x 2 | 1 x 2 | 3]", "S[0: ~1 x 4 | 3]"),
        (4, "p(SUM)", "P(sum)"),
    ],
)
def test_canonical_form(length, written, canonical):
    assert str(place((length,), Mesh(tp=2), parse_placement(written))) == canonical


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("S[1]", "there is no dimension 1"),
        ("S[0], R", "one entry for each mesh axis"),
        ("S[0: 3 x 2]", "it cuts 6 elements"),
        ("S0", "cannot read"),
        ("P(mean)", "cannot read"),
    ],
)
def test_placements_that_do_not_fit(text, message):
    with pytest.raises(Error, match=message):
        held(8, Mesh(tp=2), text)


def test_mesh():
    mesh = Mesh.parse(" dp = 2, tp=3")
    assert mesh == Mesh(dp=2, tp=3) != Mesh(tp=3, dp=2)
    assert mesh.groups("dp") == [(0, 3), (1, 4), (2, 5)]


@pytest.mark.parametrize("text", ["", "tp", "tp=0", "tp=-1", "tp=2.5", "tp=2,tp=2", "tp=99999"])
def test_bad_meshes(text):
    with pytest.raises(Error, match="mesh: "):
        Mesh.parse(text)
