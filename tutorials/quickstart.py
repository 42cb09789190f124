"""Compare `MSLAdam()` with `Adam()` on scikit-learn's digits. Only the optimizer differs."""

import keras
from sklearn import datasets, model_selection

import mslfun

images, labels = datasets.load_digits(return_X_y=True)
x, x_test, y, y_test = model_selection.train_test_split(images / 16, labels, random_state=0)

for name, optimizer in [("Adam()", keras.optimizers.Adam()), ("MSLAdam()", mslfun.MSLAdam())]:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(64, "relu"),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(10, "softmax"),
        ]
    )
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(x, y, epochs=15, verbose=0).history
    _, accuracy = model.evaluate(x_test, y_test, verbose=0)
    print(f"{name:10} training loss {history['loss'][-1]:.3f}, test accuracy {accuracy:.3f}")
