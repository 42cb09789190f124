"""The published methods in float64 NumPy, written from their formulas without mslfun.

A problem is a function of the step number that returns that batch's `(f, gradient)`.
"""

import numpy as np

CURVATURE, OPTIMUM = np.array([1.0, 100.0]), np.array([1.0, -1.0])


def get_quadratic_batch(k):
    return (lambda x: CURVATURE @ (x - OPTIMUM) ** 2 / 2), (lambda x: CURVATURE * (x - OPTIMUM))


def make_logistic_problem(inputs, labels, batch_indices):
    def get_batch(k):
        signed = labels[batch_indices[k], None] * inputs[batch_indices[k]]
        return (
            lambda w: np.logaddexp(0, -signed @ w).mean(),
            lambda w: -(signed / (1 + np.exp(signed @ w))[:, None]).mean(axis=0),
        )

    return get_batch


def compute_direction(kind, g, beta, m, v, max_v, k):
    """Return d, the momentum, the second moment and its maximum at step k, counted from 1."""
    if kind == "gradient":
        return g, m, v, max_v
    if kind == "heavy_ball":
        return g + beta * m, g + beta * m, v, max_v
    if kind == "adagrad":
        return g / (np.sqrt(v + g**2) + 1e-8), m, v + g**2, max_v
    m = beta * m + (1 - beta) * g
    if kind == "sgdm":
        return m, m, v, max_v
    v = 0.999 * v + 0.001 * g**2
    max_v = np.maximum(max_v, v)
    second_moment = {"adam": v, "amsgrad": max_v}[kind] / (1 - 0.999**k)
    return m / (np.sqrt(second_moment) + 1e-8), m, v, max_v


def run_backtracking(f, x, g, d, eta, c):
    """Halve `eta` until the paper's condition (3) holds. Return it and the trial count."""
    trial_count = 1
    while f(x - eta * d) > f(x) - c * eta * (g @ d):
        eta, trial_count = eta / 2, trial_count + 1
    return eta, trial_count


def run_msl(problem, x, steps, kind, repair, beta=0.9, c=0.5, growth=2.0, initial=1.0):
    """Return one dict per step, with the new x and the expected fields of `Info`."""
    zero, initial_eta, log = np.zeros_like(x), initial, []
    m = v = zero
    for k in range(1, steps + 1):
        f, gradient = problem(k - 1)
        g, damped_beta = gradient(x), beta
        d, new_m, new_v, _ = compute_direction(kind, g, damped_beta, m, v, zero, k)
        raw_slope = g @ d
        if raw_slope <= 0 and repair in ("restart", "restart_momentum"):
            restarted_v = zero if repair == "restart" else v
            d, new_m, new_v, _ = compute_direction(kind, g, damped_beta, zero, restarted_v, zero, k)
        while g @ d <= 0 and repair == "correct":
            damped_beta /= 2
            d, new_m, new_v, _ = compute_direction(kind, g, damped_beta, m, v, zero, k)
        eta, trial_count = run_backtracking(f, x, g, d, initial_eta, c) if g @ d > 0 else (0.0, 0)
        row = {
            "loss": f(x),
            "step_size": eta,
            "slope": g @ d,
            "raw_slope": raw_slope,
            "beta": damped_beta,
        }
        row |= {
            "trials": trial_count,
            "repaired": raw_slope <= 0 and repair != "none",
            "accepted": eta > 0,
        }
        x, m, v, initial_eta = x - eta * d, new_m, new_v, growth * eta or initial_eta
        log.append(row | {"x": x})
    return log


def run_sls(problem, x, steps, kind, beta, c, growth, initial):
    """Return the iterates of a method that searches along the direction for β = 0."""
    m = v = max_v = displacement = np.zeros_like(x)
    path = [x]
    for k in range(1, steps + 1):
        f, gradient = problem(k - 1)
        g, base = gradient(x), "gradient" if kind == "polyak" else kind
        eta, _ = run_backtracking(
            f, x, g, compute_direction(base, g, 0.0, m, v, max_v, k)[0], initial, c
        )
        d, m, v, max_v = compute_direction(base, g, beta, m, v, max_v, k)
        displacement = -eta * d + (beta * displacement if kind == "polyak" else 0)
        x, initial = x + displacement, growth * eta
        path.append(x)
    return np.array(path)
