"""The public data sets of the benchmark, and the synthetic ones."""

import gzip
from pathlib import Path

import attrs
import numpy as np
from numpy.typing import NDArray
from sklearn import datasets

DEBIAN_FASHION_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")

Rows = tuple[NDArray, NDArray]


@attrs.frozen
class Split:
    """The inputs and targets of the training set and of the held-out set."""

    train: Rows
    held_out: Rows


def split_rows(x: NDArray, y: NDArray, train_row_count: int | None = None) -> Split:
    """Shuffle and hold out 20%. `train_row_count` limits the size of the training set."""
    x, y = (a.astype("float32" if a.dtype.kind == "f" else "int32") for a in (x, y))
    order = np.random.default_rng(0).permutation(len(x))
    train, held_out = np.split(order, [len(x) * 4 // 5])
    return Split(
        (x[train[:train_row_count]], y[train[:train_row_count]]), (x[held_out], y[held_out])
    )


def standardize_columns(a: NDArray) -> NDArray:
    return (a - a.mean(0)) / a.std(0)


def load_fashion_images(data_directory: Path, split_name: str = "train") -> Rows:
    """Load Fashion-MNIST (28 x 28, in [0, 1]) from `data_directory`, or Debian's package."""
    directory = (
        data_directory
        if (data_directory / "train-images-idx3-ubyte.gz").exists()
        else DEBIAN_FASHION_DIRECTORY
    )

    def read_file(name: str, header_size: int) -> NDArray:
        raw = gzip.decompress((directory / f"{split_name}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(raw, "uint8", offset=header_size)

    images = read_file("images-idx3", 16).reshape(-1, 28, 28, 1)
    return images / np.float32(255), read_file("labels-idx1", 8)


def load_pooled_fashion(data_directory: Path) -> Rows:
    """Load Fashion-MNIST pooled to 14 x 14, as rows of 196 values."""
    x, y = load_fashion_images(data_directory)
    pooled = sum(x[:, i::2, j::2] for i in (0, 1) for j in (0, 1))
    return np.reshape(pooled, (-1, 196)) / 4, y


def load_digits() -> Rows:
    x, y = datasets.load_digits(return_X_y=True)
    return x / 16, y


def load_libsvm(data_directory: Path, name: str) -> Rows:
    x, y = datasets.load_svmlight_file(str(data_directory / f"{name}.libsvm"))
    return x.toarray(), (y == y.max()).astype(float)[:, None]


def load_uci(data_directory: Path, name: str, scaled: bool = True) -> Rows:
    table = np.loadtxt(next(data_directory.glob(f"uci_{name}*.txt")))
    table = standardize_columns(table) if scaled else table
    return table[:, :-1], table[:, -1:]


def load_shakespeare(data_directory: Path, length: int) -> Rows:
    """Load disjoint windows of characters, with the next characters as targets."""
    text = np.frombuffer((data_directory / "tinyshakespeare.txt").read_bytes(), "uint8")
    codes = np.unique(text, return_inverse=True)[1]
    windows = codes[: len(codes) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    return windows[:, :-1], windows[:, 1:]


def generate_ratings(
    user_count: int = 1000, item_count: int = 500, row_count: int = 100_000
) -> Rows:
    """Sample noisy entries of a rank-6 matrix. Item indices start at `user_count`."""
    rng = np.random.default_rng(1)
    factors = rng.normal(size=(user_count + item_count, 6)) / 6**0.25
    pairs = np.stack(
        [
            rng.integers(user_count, size=row_count),
            user_count + rng.integers(item_count, size=row_count),
        ],
        1,
    )
    return pairs, factors[pairs].prod(1).sum(1, keepdims=True) + 0.3 * rng.normal(
        size=(row_count, 1)
    )


def split_with_outliers(rows: Rows) -> Split:
    """Add an error of about 100 standard deviations to one training target in 2000."""
    clean = split_rows(*rows)
    x, y = clean.train
    rng = np.random.default_rng(2)
    errors = (rng.random(y.shape) < 5e-4) * 100 * rng.normal(size=y.shape)
    return Split((x, y + errors.astype("float32")), clean.held_out)


def load_photograph() -> Rows:
    """Load the pixel coordinates and colors of a scikit-learn sample photograph."""
    image = datasets.load_sample_image("china.jpg")[::2, ::2] / 255
    grid = np.meshgrid(*(np.linspace(-1, 1, n) for n in image.shape[:2]), indexing="ij")
    return np.stack(grid, -1).reshape(-1, 2), image.reshape(-1, 3)
