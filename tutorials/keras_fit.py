"""`MSLAdam()` under `fit`, compared with a sweep of Adam's learning rate and with the paper's rule.

The paper's search requires each step to achieve half of the predicted reduction on its own batch.
With momentum, small batches and dropout, the slope is often barely positive. One such batch forces
a very small step size, which may only double once per epoch, so the step size decays.
`MSLAdam()` also searches, but it allows for the noise and limits the effect of any one batch.
"""

import argparse
from pathlib import Path

import keras
import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import mslfun
from mslfun import plot

DIGITS = load_digits()
X, X_TEST, Y, Y_TEST = train_test_split(DIGITS.data / 16, DIGITS.target, random_state=0)


def train_model(
    optimizer: keras.optimizers.Optimizer, epochs: int
) -> tuple[keras.callbacks.History, float]:
    """Return the history and the test accuracy. All optimizers start from the same weights."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(optimizer=optimizer, loss="sparse_categorical_crossentropy")
    # The logger is optional. It adds the step size and the counts of trials and repairs.
    callbacks = [mslfun.SearchLogger()] if isinstance(optimizer, mslfun.MSLOptimizer) else []
    history = model.fit(X, Y, batch_size=32, epochs=epochs, callbacks=callbacks, verbose=0)
    predictions = keras.ops.convert_to_numpy(model(X_TEST)).argmax(axis=1)
    return history, (predictions == Y_TEST).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="figures", dest="output_directory")
    parser.add_argument("--short", action="store_true", help="two epochs and one rate")
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    epochs = 2 if args.short else 30
    learning_rates = [1e-3] if args.short else [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1]

    optimizers = {f"Adam({rate:g})": keras.optimizers.Adam(rate) for rate in learning_rates}
    optimizers["MSLAdam()"] = mslfun.MSLAdam()
    optimizers["the paper's MSL-Adam"] = mslfun.MSLOptimizer(mslfun.paper.msl_adam())
    histories = {}
    print(f"{'':24}training loss  test accuracy")
    for name, optimizer in optimizers.items():
        histories[name], accuracy = train_model(optimizer, epochs)
        print(f"{name:24}{histories[name].history['loss'][-1]:13.4f}{accuracy:15.3f}")

    adam_histories = [histories[f"Adam({rate:g})"] for rate in learning_rates]
    searches = {name: history for name, history in histories.items() if "MSL" in name}
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    # The searches have no learning rate, so each is a horizontal line in Adam's sweep.
    repeated_histories = {
        name: [history] * len(learning_rates) for name, history in searches.items()
    }
    plot.sweep(
        learning_rates,
        repeated_histories | {"Adam": adam_histories},
        ax=left,
        xlabel="Adam's learning rate",
    )
    plt.setp(left.lines[:2], marker="")
    left.set_ylabel("training loss in the last epoch")
    left.legend(fontsize="small")
    plot.curves(searches | {"Adam()": histories["Adam(0.001)"]}, ax=right)
    right.set_ylabel("training loss")
    figure.savefig(args.output_directory / "keras-sweep.png", dpi=80)

    figure, axes = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    plot.diagnostics(searches, axes=axes)
    figure.savefig(args.output_directory / "keras-search.png", dpi=80)


if __name__ == "__main__":
    main()
