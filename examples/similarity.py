"""A cosine lookup spread over devices in two lines, and the rewrite that beats it where it applies."""

import time

import torch
import torch.nn.functional as F

from lightning_dpx import parallelize

queries, table = torch.randn(512, 1, 128), torch.randn(2048, 128)


def timed(name, function):
    function()
    start = time.perf_counter()
    scores = function()
    print(f"{name:<28}{(time.perf_counter() - start) * 1000:8.1f} ms")
    return scores


if __name__ == "__main__":
    plain = timed("the plain call", lambda: F.cosine_similarity(queries, table, dim=2))

    similarity = parallelize(F.cosine_similarity, resident={"x2": table})
    spread = timed("parallelize", lambda: similarity(queries, dim=2))

    # Every query against every row is a matrix product, which never makes the 512 × 2,048 × 128 tensor at all.
    product = timed("normalize, then multiply", lambda: F.normalize(queries[:, 0]) @ F.normalize(table).T)
    torch.testing.assert_close([spread, product], [plain, plain])
