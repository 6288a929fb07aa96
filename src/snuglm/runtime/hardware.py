"""Plain facts about a device. Every decision that depends on one is a pure function of these."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    kind: str  # cpu, cuda, rocm, mps or xpu
    name: str
    count: int
    memory: int  # What one process may take of one device, in bytes.
    total_memory: int
    native: tuple[str, ...] = ("fp32",)
    tf32: bool = False
    flash: bool = False  # Whether the flash attention kernel runs in half precision.
    unified: bool = False  # Whether the device's memory is the host's.
    can_compile: bool = False
    threads: int = 1
    host_memory: int = 12 * 2**30  # What is free of it. For a card that is not here, that of a 16 GB machine.
    fp64: bool = True
    # Whether oneDNN is far faster at fp32 products than BLAS: MKL leaves AVX-512 unused on AMD's processors.
    slow_blas: bool = False
    collectives: bool = True  # Whether this PyTorch has the maker's library for several GPUs, such as NCCL.
    # PyTorch's index of the GPU for each process. The first `count` are alike; the rest only serve --nproc.
    indices: tuple[int, ...] = ()
    # The maker's peak FLOP/s by precision and bytes per second; only for a card that is named, not present.
    rated_flops: tuple[tuple[str, float], ...] = ()
    rated_bandwidth: float = 0.0
    graphs: bool = False  # Whether kernels may be recorded and replayed, as CUDA graphs.
    fused: bool = False  # Whether snuglm's own kernels can be compiled for it.
    old_compiler: bool = False  # With `slow_blas`: whether g++ is before 10, and so lacks bf16 instructions.
    expandable: bool = False  # Whether a GPU's allocator grows its segments, and so leaves few fragments.
    locks_pages: bool = False  # Whether a GPU's driver pins much host memory, which it then copies by itself.
    own_blas: bool = False  # Whether BLAS is by the processor's maker: MKL on Intel's.
    # Whether a short product is faster with its columns dealt out to the threads: MKL with AMD's AVX2.
    products_by_columns: bool = False
    side_by_side: bool = True  # Whether a CPU's passes may run so. A plan turns it off to count whole ones.
    tidy_heap: bool = False  # Whether this process has `host.TIDY_HEAP`, and so fragments less.

    @property
    def device(self) -> str:
        """PyTorch's name for it."""
        return "cuda" if self.kind == "rocm" else self.kind

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def most_processes(self) -> int:
        return len(self.indices) or self.count

    @property
    def signature(self) -> str:
        """Equal on two machines when the same execution settings suit both."""
        sizes = f"{self.total_memory / 2**30:.0f} GiB, threads: {self.threads}"
        return f"{self.count} x {self.name}, {sizes}{', fused kernels' * self.fused}"


def usable_memory(free: int, total: int, host_available: int, unified: bool, count: int = 1) -> int:
    """Unified-memory drivers can report more free memory than exists, and theirs is also the host's."""
    usable = min(free, total)
    return min(usable, host_available // count) if unified else usable


def nvidia_precisions(capability: tuple[int, int]) -> tuple[str, ...]:
    """Before Ampere, bf16 is only emulated, whatever PyTorch claims; before Volta, fp16 is no faster."""
    if capability >= (8, 0):
        return ("fp32", "bf16", "fp16")
    return ("fp32", "fp16") if capability >= (7, 0) or capability == (6, 0) else ("fp32",)


def amd_precisions(target: str) -> tuple[str, ...]:
    """Vega and RDNA 1 and 2 have no bf16 instructions."""
    without_bf16 = target.startswith(("gfx8", "gfx900", "gfx906", "gfx90c", "gfx10"))
    return ("fp32", "fp16") if without_bf16 else ("fp32", "bf16", "fp16")
