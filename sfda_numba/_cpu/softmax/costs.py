"""What the steps of a softmax sum take on one core."""

from ...softmax._planning.costs import Costs
from ..runtime.machine import VECTOR_BYTES

COSTS = Costs(
    term=1.7e-10 / VECTOR_BYTES,
    point=0,
    stencil=1e-9,
    grids=1e-4,
    product=4e-10,
    # With four axes, a small grid would mean far too many cells.
    grid_bytes=(48 * 2**20, 48 * 2**20, 112 * 2**20, 256 * 2**20),
    has_exponential_splines=True,
    visit=5e-9,
    pairs_per_visit=40,
    small_cell=1.5e-3,
    tree=6e-4,
    tree_entry=1e-8,
    forecast_queries=2**62,
    basis=3e-10,
    column=5e-8,
    triangle=1024,
    small_gaussian=4e-3,
    node=(5e-9, 1e-9, 6e-10),
    convolution_bytes=512 * 2**20,
    gaussian_tree=4e-7,
    prefix_columns=8,
)
