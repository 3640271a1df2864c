"""Building a BlockMask for packed `c4_web` rows, beside compiled `create_block_mask`.

We start from `seq_lens` as the loader gives it, checks included. The peer is given each token's
document index ready made. The block lists of the two are compared on every batch.
"""

import time

import torch
from common import parser
from measure import medians, packed_batches, seconds_by_turns, web_documents
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from tests.support.memory import peak_megabytes
from torchtitan_packing.segments import mask_from_seq_lens, positions_from_seq_lens

# The goal for the ratio of speeds at a row length.
GOALS = {2048: 5, 8192: 30}
LISTS = [
    f"{full}{side}_{part}"
    for full in ("", "full_")
    for side in ("kv", "q")
    for part in ("num_blocks", "indices")
]

compiled_create_block_mask = torch.compile(create_block_mask, dynamic=False)


def peer_mask(document_BT: Tensor) -> BlockMask:
    def same_document(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (document_BT[b, q] == document_BT[b, kv]) & (kv <= q)

    rows, length = document_BT.shape
    return compiled_create_block_mask(same_document, rows, None, length, length, device="cpu")


def compare(documents: list[list[int]], rows: int, seq_len: int, batches: int) -> dict[str, float]:
    seq_lens = [batch["seq_lens"] for batch, _ in packed_batches(documents, rows, seq_len, batches)]
    indices = [(positions_from_seq_lens(lengths) == 0).cumsum(1, dtype=torch.int32) for lengths in seq_lens]
    for lengths, document_BT in zip(seq_lens, indices):
        ours, theirs = mask_from_seq_lens(lengths), peer_mask(document_BT)
        for name in LISTS:
            if not torch.equal(getattr(ours, name), getattr(theirs, name)):
                raise SystemExit(f"{name} differs from create_block_mask's at {rows} x {seq_len}")
    runs = {"ours": lambda n: mask_from_seq_lens(seq_lens[n]), "peer": lambda n: peer_mask(indices[n])}
    return medians(seconds_by_turns(runs, batches))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--seq-len", type=int, nargs="+", default=list(GOALS))
    options.add_argument("--tokens", type=int, default=16384, help="in a batch, or one row if that is longer")
    options.add_argument("--batches", type=int, default=30)
    options.add_argument("--long-row", type=int, default=131072, help="the row whose memory is measured")
    args = options.parse_args()
    documents = web_documents(args)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; medians of {args.batches} batches")
    for seq_len in args.seq_len:
        rows = max(args.tokens // seq_len, 1)
        seconds = compare(documents, rows, seq_len, args.batches)
        goal = f" (goal {GOALS[seq_len]}x)" if seq_len in GOALS else ""
        print(
            f"{rows} x {seq_len}: ours {seconds['ours'] * 1e3:.2f} ms, compiled create_block_mask "
            f"{seconds['peer'] * 1e3:.2f} ms, {seconds['peer'] / seconds['ours']:.1f}x{goal}, "
            "same block lists"
        )
    seq_lens = packed_batches(documents, 1, args.long_row, 1)[0][0]["seq_lens"]
    megabytes = peak_megabytes(lambda: mask_from_seq_lens(seq_lens))
    start = time.perf_counter()
    mask_from_seq_lens(seq_lens)
    milliseconds = (time.perf_counter() - start) * 1e3
    print(f"1 x {args.long_row}: {milliseconds:.0f} ms, peak {megabytes:.0f} MB (goal 200 MB)")


if __name__ == "__main__":
    main()
