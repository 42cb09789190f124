"""A sweep builds hundreds of models in one process, and each must be freed."""

import gc
import weakref
from pathlib import Path

import keras
import pytest

import mslfun
from tests.keras.helpers import (
    compile_and_fit,
    make_dense,
    mark_slow,
)

MAPS = Path("/proc/self/maps")


def train_and_delete_model(optimizer_class, width):
    model = keras.Sequential([keras.Input((6,)), make_dense(width, "relu"), make_dense(1)])
    compile_and_fit(model, optimizer_class(), epochs=1)
    references = [weakref.ref(x) for x in (model, model.optimizer, model.layers[0].kernel)]
    del model
    keras.backend.clear_session()
    gc.collect()
    return references


@pytest.mark.skipif(not MAPS.exists(), reason="Only Linux lists a process's memory maps.")
@pytest.mark.parametrize("optimizer_class", [mslfun.MSLAdam, mark_slow(mslfun.MSLSoap)])
@pytest.mark.slow
def test_deleted_models_are_freed(optimizer_class):
    def count_executable_maps():
        """XLA never unmaps compiled code, which takes about 50 maps for a small model."""
        return sum("x" in line.split()[1] for line in MAPS.read_text().splitlines())

    train_and_delete_model(optimizer_class, 20)
    before = count_executable_maps()
    references = [
        ref for width in (21, 22) for ref in train_and_delete_model(optimizer_class, width)
    ]
    train_and_delete_model(optimizer_class, 23)  # Keras itself keeps the latest model
    assert count_executable_maps() - before < 10
    assert [ref() for ref in references] == [None] * len(references)
