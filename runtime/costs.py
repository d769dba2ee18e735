"""The constants by which default schedules are ranked. They affect speed alone."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class CpuCosts:
    """In cycles of one core. The defaults were fitted to the benchmark's layers on an AVX-512 Xeon."""

    fewest_channels: int  # that fill a vector of float32; with fewer, lanes run along the width
    latency: int = 4  # before an accumulator can take its next term
    multiply_adds_per_cycle: int = 2
    loads_per_cycle: int = 2
    instructions_per_cycle: float = 3.3
    epilogue_operations_per_cycle: int = 3
    loop_instructions: int = 3  # of each iteration
    loop_restart: int = 6  # on entering the innermost loop of a tile
    tile_start: int = 20
    scattered_store: float = 1.5  # for each lane
    # What a load adds to a step, and a byte of a panel in L2 or beyond it: most of their cost is hidden.
    load: float = 0.14
    l2_byte: float = 0.004
    far_byte: float = 0.02
    line_pair_bytes: int = 128  # that each channel of an image keeps in L1
    held_taps: float = 1.2  # factor: unrolled taps keep inputs in registers that the tile needs
    many_planes: float = 1.15  # factor: windows along the rows of many planes straddle lines that do not stay in L1
    window_alone: float = 1.3  # factor: with nothing else to reuse, a tile seldom earns its copy of the image
    tested_column: float = 0.3  # share, for each further column whose test cannot leave the tile
    code_size: float = 8000  # multiply-adds in all versions of a tile that count as doubling its time
    odd_symbolic_tile: float = 1.05  # factor: real sizes are often small multiples of four
    # Winograd's transforms: a vector loaded or stored, or each lane of one that is not dense in memory.
    transform_access: float = 1.5
    transform_lane: float = 2.0
    unaligned_transform: float = 2.0  # factor, where the channels do not fill whole vectors
    transform_operations_per_cycle: float = 2.0
    exposed_memory: float = 1.3  # factor: a transform hides less of the tensors' traffic than a direct sum does
    l2_weight_byte: float = 0.008  # where the weights of two points do not fit L1
    streamed_byte: float = 0.2  # from the cache that the cores share
    handed_byte: float = 0.1  # that another core may have written
    whole_input: float = 1.0  # times that a whole transformed input is handed over, besides once for each reader
    evicting_weights: float = 0.0  # share of a panel of weights that pushes a block out of L2
    memory_byte: float = 0.35
    shared_cache_bytes: int = 14 << 20  # that one kernel can count on
    exposed_stream: float = 0.25  # share of the shorter of products and prefetched weights that is not hidden
    exposed_first_use: float = 1.0  # the same share, if each weight is used by one tile alone
    assumed_threads: int = 4  # that should all get a task
    idle_tasks: float = 0.25  # that each of them waits at the end
    winograd_doubt: float = 1.4  # factor on all but its products: that part is known least well
    winograd_margin: float = 1.05  # factor by which its estimate must beat that of the direct sum


# Fitted on a Zen 3. Cores with AVX2 alone issue more instructions for each vector, and have a quicker shared cache.
AVX2 = CpuCosts(
    fewest_channels=8,
    latency=5,
    instructions_per_cycle=4,
    load=0.05,
    streamed_byte=0.03,
    handed_byte=0.06,
    whole_input=24,
    evicting_weights=1,
    memory_byte=0.2,
    exposed_stream=0.1,
    exposed_first_use=0.25,
)


@dataclass(frozen=True)
class GpuCosts:
    """Rates are for each compute unit. All else is in instructions, or a factor, and was fitted on an H200."""

    operations_per_second: float
    bytes_per_second: float
    busy_items: int  # that keep a compute unit occupied
    fewest_channels: int = 16
    cache_bytes: int = 16 << 20  # of an operand that groups keep reading, beside all else
    pairs_share_reads: bool = False  # of local memory, which then take half the time
    # Of the shorter of arithmetic and memory time, the share that is not hidden, and what it gains when they are equal.
    least_overlap_loss: float = 0.15
    even_overlap_loss: float = 0.4
    local_row_read: float = 1.2  # for each product, over the item's rows
    symbolic_axis: int = 80  # to find an item's place along it, which takes a division at run time
    barrier: int = 100
    aligned_copy: int = 4  # of one element to local memory
    unaligned_copy: int = 10
    row_start: int = 48  # of each run along the depth
    transposing_copy: int = 5
    strided_copy: int = 8
    stride_element: int = 6  # for each element of the stride
    crowded_registers: int = 8192  # accumulators in a group, beyond which fewer groups fit a unit
    crowding: float = 1.08
    fused_taps: float = 1.05
    uneven_warps: float = 1.08  # they do not spread evenly over four schedulers
    start_per_accumulator: float = 1 / 8  # in terms: nothing hides a group's first loads and last stores
    few_warps: float = 0.5  # share: few warps hide little latency
    matrix_product: float = 0.2  # on tensor cores, and what reading their rows and columns adds
    matrix_row_read: float = 0.3
    matrix_column_read: float = 0.6
    # For products of several warps, in cycles of a compute unit, or in what it gets through in one.
    cycles_per_second: float = 1.9e9
    group_product_bytes: float = 4200  # products, times the size of an operand
    local_bytes: float = 117
    cached_bytes: float = 64
    half_lines: float = 1.3  # factor, where a row of a tile is half a line of the cache
    stored_bytes: float = 100
    register_copy: float = 0.045  # of one element
    fused_copy: float = 3  # factor, where the taps have to be told apart for each element
    fetch_cycles: float = 4  # for an item to start one
    load_latency: float = 750
    step_cycles: float = 30
    step_gap: float = 300  # between the products of two steps, if the first have to finish
    group_start: float = 1000
    score_operations: int = 8  # that turn a dot of a chain into a weight
    row_operations: int = 500  # for each of its rows in a step, however few its keys
    next_launch_seconds: float = 1.5e-6  # of a kernel that is already queued
    registers: int = 65536
    spare_registers: float = 36  # of an item, beside those below
    copied_registers: float = 0.9  # for each element that it copies through them
    fetch_registers: float = 2.3  # for each fetch of an image
    # Winograd's transforms, as multiples of the transformed tensor's bytes, where the other one is dense or is not.
    dense_transform: float = 2.0
    strided_transform: float = 4.0
    launch_seconds: float = 1.2e-5
    winograd_margin: float = 2.0  # factor by which its estimate must beat that of the direct sum, if not measured


NVIDIA = GpuCosts(2.4e11, 3e10, 256, pairs_share_reads=True, winograd_margin=1.2)  # measured on an H200
# Not measured: a phone's nominal 128 lanes at 0.8 GHz in each of some eight units, which share 50 GB/s.
OTHER_GPU = GpuCosts(1e11, 6e9, 256)
# Not measured: a core that runs one work-group at a time, with eight operations for each byte of memory traffic.
CPU_DEVICE = GpuCosts(4.8e10, 6e9, 1)
