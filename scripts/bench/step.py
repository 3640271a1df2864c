"""Forward and backward of `debugmodel` on packed `c4_web`, beside torchtitan 0.2.2's default.

Both get the same weights and rows, in float32 on CPU, without compiling. torchtitan attends plain
causally, across documents. Our time includes positions, masks and the loss. Memory is the allocator's
peak in one step, plus the model's weights and buffers.
"""

import time
from functools import partial

import torch
from common import parser
from measure import Batch, packed_batches, seconds_by_turns, web_documents
from torchtitan.components.loss import cross_entropy_loss
from torchtitan.models.llama3 import Transformer, llama3_args

from tests.support.memory import peak_megabytes
from torchtitan_packing.batch import post_dataloading_process
from torchtitan_packing.model.decoder.config import FLAVORS
from torchtitan_packing.model.decoder.model import Decoder
from torchtitan_packing.model.loss import chunked_cross_entropy

# Rows a batch, batches timed, and the goal for the ratio of speeds.
CASES = {2048: (2, 5, 1.1), 8192: (1, 3, 1.5)}
OTHER_LENGTHS = (1, 3, 1)


def our_step(model: Decoder, batches: list[Batch], turn: int = 0) -> None:
    inputs, labels, extra_inputs, extra_kwargs = post_dataloading_process(*batches[turn], model)
    head = partial(chunked_cross_entropy, labels=labels)
    model(inputs, **extra_inputs, **extra_kwargs, head=head).backward()
    model.zero_grad()


def titan_step(model: Transformer, batches: list[Batch], turn: int = 0) -> None:
    input_dict, labels = batches[turn]
    cross_entropy_loss(model(input_dict["input"]), labels).backward()
    model.zero_grad()


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--seq-len", type=int, nargs="+", default=list(CASES))
    options.add_argument("--batches", type=int, help="batches to time at each length")
    options.add_argument("--cpu-time", action="store_true", help="use processor time, for a busy machine")
    args = options.parse_args()
    documents = web_documents(args)
    ours = Decoder(FLAVORS["debugmodel"])
    ours.init_weights(seed=0)

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"{'rows':>10} {'':>11} {'tokens/s':>9} {'peak MB':>8}")
    for seq_len in args.seq_len:
        rows, count, goal = CASES.get(seq_len, OTHER_LENGTHS)
        batches = packed_batches(documents, rows, seq_len, args.batches or count)
        # torchtitan's trainer cuts the RoPE table to the row length like this.
        llama3_args["debugmodel"].max_seq_len = seq_len
        titan = Transformer(llama3_args["debugmodel"])
        titan.load_state_dict(ours.state_dict())
        models = {"torchtitan": titan, "ours": ours}
        steps = {"torchtitan": partial(titan_step, titan, batches), "ours": partial(our_step, ours, batches)}
        seconds = seconds_by_turns(
            steps, len(batches), time.process_time if args.cpu_time else time.perf_counter
        )
        speed, memory = {}, {}
        for name, model in models.items():
            speed[name] = len(batches) * rows * seq_len / sum(seconds[name])
            resident = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
            memory[name] = peak_megabytes(steps[name]) + resident / 1e6
            print(f"{f'{rows} x {seq_len}':>10} {name:>11} {speed[name]:9.0f} {memory[name]:8.0f}")
        print(
            f"{'':>10} {'ratio':>11} {speed['ours'] / speed['torchtitan']:8.2f}x "
            f"{memory['ours'] / memory['torchtitan']:7.2f}x   goal: at least {goal}x, at most 1x"
        )


if __name__ == "__main__":
    main()
