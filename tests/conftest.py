import os

# Leave the GPU's memory to be shared by the test workers and the programs that they start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax
import pytest
from jax.sharding import AxisType

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")  # a GPU's default is not float32

hypothesis.settings.register_profile(
    "quick",
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def one_device():
    """What a machine with a single device gets: fast paths need to know that nothing is sharded."""
    mesh = jax.make_mesh((1,), ("only",), (AxisType.Auto,), devices=jax.devices()[:1])
    with jax.set_mesh(mesh):
        yield


@pytest.fixture(autouse=True, scope="module")
def compile_quickly(request):
    """Most tests compile a tiny program and run it once, so they skip the code generator's work.

    Modules about the last digits are marked `optimized`: a fused multiply-add can change those.
    """
    optimized = request.node.get_closest_marker("optimized") or jax.default_backend() != "cpu"
    jax.config.update("jax_disable_most_optimizations", not optimized)
    yield
    jax.clear_caches()  # thousands of live executables would exhaust the process's memory maps
