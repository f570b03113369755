import itertools
import random

import pytest

from meshloom.core.binding import bind_symbols
from meshloom.core.bounds import Axis, is_nonnegative, simplify, upper_bound
from meshloom.core.errors import Error
from meshloom.core.sizes import (
    FUNCTIONS,
    ceildiv,
    common_factor,
    evaluate,
    minimum,
    parse_size,
    rank,
    symbol,
    var,
)

A, B, I, J, W = symbol("a"), symbol("b"), var("i"), var("j"), rank("tp", 3)  # noqa: E741
RANGES = (Axis(I, A), Axis(J, minimum(4, A - I)))


def test_equal_sizes_compare_equal():
    assert (A + B) * (A - B) == A * A - B * B
    assert (6 * A + 4) // 2 == 3 * A + 2
    assert (64 * A + 3) % 8 == 3
    assert A // 2 // 3 == A // 6
    assert (A * B + B) // (A + 1) == B
    assert minimum(A + 1, A) == A
    assert type(A - A) is int


def test_common_factor():
    assert common_factor(576, 9) == 9
    assert common_factor(64 * A, A) == A
    assert common_factor(6 * A * B, 4 * A) == 2 * A
    assert common_factor(A, B) == 1


def test_symbols_are_solved_in_any_order():
    assert bind_symbols([(A + B, 10), (2 * A, 6)]) == {A: 3, B: 7}


@pytest.mark.parametrize("text", ["1.5", "a / 2", "floordiv(a, 0)", "f(a)", "", "a b", "é"])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(Error):
        parse_size(text)


def draw(random, leaves, depth):
    """A size, and a function that computes it with Python's integers."""
    if depth == 0:
        leaf = random.choice([*leaves, random.randint(0, 9)])
        return leaf, lambda values: values.get(leaf, leaf)
    (left, f), (right, g) = (
        draw(random, leaves, depth - 1),
        draw(random, leaves, random.randrange(depth)),
    )
    name = random.choice(["+", "+", "-", "*", *FUNCTIONS])
    if name in ("floordiv", "mod"):
        divisor = random.choice([2, 3, 4, 6, B + 1])
        right, g = divisor, lambda values: evaluate(divisor, values)
    plain = {
        "+": lambda x, y: x + y,
        "-": lambda x, y: x - y,
        "*": lambda x, y: x * y,
        "floordiv": lambda x, y: x // y,
        "mod": lambda x, y: x % y,
        "min": min,
        "max": max,
    }[name]
    return FUNCTIONS.get(name, plain)(left, right), lambda values: plain(f(values), g(values))


POINTS = [
    {A: a, B: b, I: i, J: j, W: w}
    for a, b, w in itertools.product((1, 2, 7), (0, 3), range(3))
    for i in sorted({0, a // 2, a - 1})
    for j in sorted({0, min(4, a - i) - 1})
]


def test_random_sizes_keep_their_values_and_proofs_are_sound():
    generator, proved = random.Random(0), 0
    for _ in range(600):
        size, compute = draw(generator, [A, B, I, J, W], generator.randint(1, 3))
        values = [compute(point) for point in POINTS]
        for form in (size, simplify(size, RANGES)):
            assert [evaluate(form, point) for point in POINTS] == values, size
        if is_nonnegative(size, RANGES):
            proved += 1
            assert min(values) >= 0, size
        if (bound := upper_bound(size)) is not None:
            assert max(values) <= bound, size
    assert proved > 300


def test_random_sizes_parse_back():
    generator = random.Random(1)
    for _ in range(300):
        size, _ = draw(generator, [A, B, W], 3)
        assert parse_size(str(size)) == size


def test_the_last_tile_is_proved_to_stay_inside():
    ranges = (Axis(I, ceildiv(A, 64)), Axis(J, minimum(64, A - 64 * I)))
    assert is_nonnegative(A - 1 - (64 * I + J), ranges)
    assert not is_nonnegative(A - 2 - (64 * I + J), ranges)


@pytest.mark.parametrize(("height", "width"), [(28, 28), ((A + 1) // 2, (B + 1) // 2)])
def test_a_strided_window_on_a_tile_of_merged_axes_is_proved_to_stay_inside(height, width):
    tile, points = var("tile"), height * width
    ranges = (
        Axis(tile, ceildiv(points, 264)),
        Axis(J, 3),
        Axis(I, minimum(264, points - 264 * tile)),
    )
    row = 2 * ((264 * tile + I) // width) + J
    assert is_nonnegative(2 * height - row, ranges)
    assert not is_nonnegative(2 * height - 1 - row, ranges)


def test_a_proof_with_endless_cases_gives_up():
    n = symbol("n")
    length, least, heights = n, 4, 0
    for _ in range(6):
        length = ceildiv(length, 32)
        least = minimum(length, least)
        heights += ceildiv(3 * length, 32) + ceildiv(3 * least, 16)
    assert not is_nonnegative(heights - ceildiv(n, 64))
    assert is_nonnegative(heights)
