"""What the steps of a softmax sum should take on an H100.

These are estimates, from counts of instructions and bytes and the card's published rates. None has
been measured.
"""

from ...softmax._planning.costs import Costs

COSTS = Costs(
    # A warp of pairs waits about 4 cycles of one multiprocessor for shared memory, at d = 3.
    term=1e-14,
    # Sorting a point and gathering its rows outweigh all but the largest stencils.
    point=4e-10,
    stencil=2e-12,
    # Launches are shared, so a cell pays only for its plan.
    grids=3e-5,
    product=1e-12,
    grid_bytes=(2**26, 2**26, 2**28, 2**29),
    has_exponential_splines=False,
    # About 250 bytes of memory traffic, half of them scattered.
    visit=1.5e-10,
    pairs_per_visit=300,
    small_cell=1e-4,
    tree=1.5e-3,
    tree_entry=1e-10,
    forecast_queries=2**13,
    basis=2e-12,
    column=1e-10,
    # The triangles of a million queries then take about as long as one more layer of the tree.
    triangle=2**15,
    small_gaussian=1e-3,
    node=(2e-11, 1e-11, 3e-11),
    convolution_bytes=2**31,
    gaussian_tree=4e-9,
)

#: Python takes about this long to launch one level of the tree, and to wait for it.
LEVEL_SECONDS = 5e-4
#: Cells are taken together for as long as their scratch space stays within this.
BATCH_BYTES = 2**31
