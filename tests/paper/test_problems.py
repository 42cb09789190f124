"""The test functions and the separable data."""

import numpy as np
import pytest

from mslfun import problems


@pytest.mark.parametrize(
    ("function", "points", "values"),
    [
        (problems.quadratic, [[1, -1], [48, -28]], [0, 37554.5]),
        (lambda point: problems.quadratic(point, 4), [[3, 2]], [20]),
        (problems.rosenbrock, [[1, 1], [-1.2, 1]], [0, 24.2]),
        (problems.kink, [[0, 0], [-2, 3]], [0, 11]),
    ],
)
def test_two_dimensional_function_values(function, points, values):
    np.testing.assert_allclose(function(np.array(points, float)), values)
    np.testing.assert_allclose(function([float(x) for x in points[-1]]), values[-1], rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_linear_model_loss_values(dtype):
    w, x, y = dtype([1, -2]), np.array([[1.0, 0], [0, 500]]), np.array([-1, 1])
    np.testing.assert_allclose(problems.least_squares(w, x, y), (4 + 1001**2) / 4)
    np.testing.assert_allclose(problems.logistic(w, x, y), (np.log1p(np.e) + 1000) / 2, rtol=1e-6)


@pytest.mark.parametrize("margin", [0.01, 0.5])
def test_separable_data_has_exact_margin(margin):
    x, y = problems.separable(200, 5, margin, seed=1)
    assert x.shape == (200, 6) and (x[:, -1] == 1).all() and set(y) == {-1, 1}
    np.testing.assert_allclose(np.linalg.norm(x[:, :-1], axis=1), 1)
    # Two points of opposite labels are 2·margin apart, and no point is nearer to their bisector.
    normal = (x[0] - x[1]) / (2 * margin)
    np.testing.assert_allclose([np.linalg.norm(normal), (y * (x @ normal)).min()], [1, margin])
    assert not np.array_equal(x, problems.separable(200, 5, margin, seed=2)[0])


def test_each_epoch_is_reshuffled_and_drops_incomplete_batch():
    batch_indices = problems.shuffled(11, 3, epochs=2)
    assert batch_indices.shape == (6, 3)
    assert [len(np.unique(epoch)) for epoch in batch_indices.reshape(2, 9)] == [9, 9]
    assert not np.array_equal(batch_indices[:3], batch_indices[3:])
    with pytest.raises(ValueError, match="`batch_size` must be at most `rows`"):
        problems.shuffled(2, 3, 1)
