"""What a target can do. Planning and lowering ask this table, never what kind of target they have."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class MatrixUnit:
    """A warp's matrix instruction. Each item holds two rows by two columns of the result."""

    item_rows: int  # the items of the warp, as a grid
    item_columns: int
    depth_bytes: int  # of each operand's row, for two instructions


MMA_SYNC = MatrixUnit(8, 4, 64)  # NVIDIA's, from compute capability 8.0 on


@dataclass(frozen=True)
class GroupUnit:
    """A matrix instruction of several warps, which runs beside them and reads local memory itself.

    Each warp holds two rows for each row of its items, as with a `MatrixUnit`, by up to `most_columns`.
    """

    warps: int
    item_rows: int
    item_columns: int
    most_columns: int
    depth_bytes: int  # of each operand's row, for one instruction
    widest_row_bytes: int  # of a swizzled tile

    @property
    def rows(self) -> int:
        return 2 * self.item_rows * self.warps

    @property
    def items(self) -> int:
        return self.warps * self.item_rows * self.item_columns


WGMMA = GroupUnit(4, 8, 4, 256, 32, 128)  # NVIDIA's, on Hopper alone
LINGERING_BUFFERS = 4  # with so many, one can be spared for products that go on through the next step

PMADDWD = {"dot_s16s16": 2, "dot_u8s7": 3}
VNNI = {"dot_s16s16": 1, "dot_u8s8": 1}
ARM_DOTPROD = {"dot_s8s8": 1, "dot_u8u8": 1}
DP4A = {"dot_u8s8": 1, "dot_s8s8": 1, "dot_u8u8": 1}  # NVIDIA's, from compute capability 6.1 on


@dataclass(frozen=True)
class Capabilities:
    access_bytes: int  # the widest load or store
    register_bytes: int = 0  # lanes are cut into vectors of this size; 0 leaves that to the device's own compiler
    wide_windows: bool = False  # loading more than is needed and shuffling beats loading each element
    gathers: bool = False  # one instruction loads 32 or 64 bits for each lane from anywhere
    gapped_stores: bool = False  # one masked instruction stores any subset of lanes
    narrow_indices: bool = False  # 32-bit arithmetic is cheaper than 64-bit
    free_predicates: bool = False  # a masked statement costs less than a branch around it
    max_group_size: int = 0  # items that run together and share local memory; 0 for a pool of threads instead
    local_bytes: int = 0
    max_image_size: tuple[int, int] = (0, 0)
    async_copies: bool = False  # from global to local memory, without passing through registers
    wide_atomics: bool = False  # on 64 bits, and additions of floats in one instruction
    peaks: bool = False  # one instruction gives a maximum that keeps NaN, but not the first of two zeros
    quick_exp2: bool = False
    warp_size: int = 0  # neighbouring items that can exchange registers
    matrix_unit: MatrixUnit | None = None
    group_unit: GroupUnit | None = None
    # Those of `dsl.dots` that it has, each with the instructions that adding one to a total takes.
    dot_products: Mapping[str, int] = field(default_factory=dict)

    @property
    def work_groups(self) -> bool:
        return self.max_group_size > 0
