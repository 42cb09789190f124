"""Problems that the BFGS tests share."""

import numpy as np

ROSENBROCK_START = np.array([-1.2, 1.0])


def compute_rosenbrock(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
