import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["MPLBACKEND"] = "Agg"

import keras
import pytest
import tensorflow as tf

# MirroredStrategy needs two logical CPUs. The models are too small to gain from threads.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
tf.config.threading.set_intra_op_parallelism_threads(1)

# Tracing allocates many small objects, and each full collection would also scan TensorFlow's.
gc.freeze()
gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _set_random_seed():
    keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def _configure_graph_optimizer(request):
    """Disable Grappler, which takes half of a short test's time, unless marked `optimized`."""
    is_disabled = request.node.get_closest_marker("optimized") is None
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": is_disabled})


@pytest.fixture
def close_figures():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    yield
    pyplot.close("all")


@pytest.fixture(scope="session")
def strategy():
    """One shared strategy, because the collective ops of two in one process can conflict."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
