"""The registry of kernel families. To register a `Family`, add it to the imports below."""

# ruff: noqa: F401
from tessera_tvm.schedules.families.attention import ATTENTION
from tessera_tvm.schedules.families.block_matmul import BLOCK_MATMUL
from tessera_tvm.schedules.families.check import CHECK
from tessera_tvm.schedules.families.concat import CONCAT
from tessera_tvm.schedules.families.counting_sort import COUNTING_SORT
from tessera_tvm.schedules.families.direct import DENSE, DEPTHWISE, PLANAR
from tessera_tvm.schedules.families.factorization import FACTORIZATION
from tessera_tvm.schedules.families.fallback import FALLBACK
from tessera_tvm.schedules.families.fft import FOURIER
from tessera_tvm.schedules.families.gather import GATHER
from tessera_tvm.schedules.families.gemm import CONVOLUTION, MATMUL, MLP, SKINNY_MATMUL
from tessera_tvm.schedules.families.grid_sample import GRID_SAMPLE
from tessera_tvm.schedules.families.grouped_matmul import GROUPED_MATMUL
from tessera_tvm.schedules.families.nonzero import NONZERO
from tessera_tvm.schedules.families.paged_attention import PAGED_ATTENTION
from tessera_tvm.schedules.families.pointwise import POINTWISE
from tessera_tvm.schedules.families.pool import POOL
from tessera_tvm.schedules.families.recurrent import RECURRENT
from tessera_tvm.schedules.families.reduction import GEMV, REDUCTION, STATISTICS, WINDOW
from tessera_tvm.schedules.families.resample import RESAMPLE
from tessera_tvm.schedules.families.rows import ROWS
from tessera_tvm.schedules.families.scan import CUMULATIVE, SCAN
from tessera_tvm.schedules.families.scatter import DIRECT_SCATTER, SCATTER
from tessera_tvm.schedules.families.search import SEARCH
from tessera_tvm.schedules.families.segments import SEGMENT_REDUCE
from tessera_tvm.schedules.families.sort import SELECTION, SORT
from tessera_tvm.schedules.families.transposed import TRANSPOSED
from tessera_tvm.schedules.families.weight_only import QUANTIZED_MATMUL
from tessera_tvm.schedules.families.winograd import FUSED_WINOGRAD, WINOGRAD
from tessera_tvm.schedules.family import Family

FAMILIES = {x.name: x for x in list(globals().values()) if isinstance(x, Family)}
