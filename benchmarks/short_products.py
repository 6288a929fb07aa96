"""What does dealing a product's columns out to the threads gain on this CPU, in fp32?

    python benchmarks/short_products.py

snuglm does so only on AMD's processors without AVX-512. This times it on any, against PyTorch's own product.
"""

import statistics
import time

from snuglm.runtime.host import prepare_environment, tune_allocator

# The width and the MLP's width of SmolLM2, and enough blocks that their weights do not stay in the cache.
MODELS = {"135M": (576, 1536, 12), "1.7B": (2048, 8192, 1)}
ROWS, ROUNDS = (8, 24, 64, 200, 400), 5


def main() -> None:
    prepare_environment()
    tune_allocator(keep_freed=True)
    import torch

    from snuglm.model import products

    def seconds(by_columns: bool, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> float:
        products.choose_for_fp32(onednn=False, by_columns=by_columns)
        started = time.perf_counter()
        for inputs, weight in pairs:
            products.mm(inputs, weight.T)
        return time.perf_counter() - started

    print(f"Speed against PyTorch's product, on {torch.get_num_threads()} threads")
    for name, (width, mlp, blocks) in MODELS.items():
        shapes = [(width, width), (width, width), (mlp, width), (mlp, width), (width, mlp)] * blocks
        weights = [torch.randn(shape) for shape in shapes]
        for rows in ROWS:
            pairs = [(torch.randn(rows, weight.shape[1]), weight) for weight in weights]
            ratio = statistics.median(seconds(False, pairs) / seconds(True, pairs) for _ in range(ROUNDS))
            print(f"{name}  {rows:3} rows  {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
