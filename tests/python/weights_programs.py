"""For test_weights.py, in a network of its own: syncs models over four ranks, and runs a page's examples."""

import copy
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import weft
from weft import weights


def check_dtensors(grid, line):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    layouts = [
        (line, [Shard(0)]),
        (line, [Shard(1)]),
        (line, [Replicate()]),
        (grid, [Shard(0), Shard(1)]),
        (grid, [Shard(0), Shard(0)]),
        (grid, [Replicate(), Shard(1)]),
        (grid, [_StridedShard(0, split_factor=2), Shard(0)]),
        (grid, [_StridedShard(1, split_factor=3), Replicate()]),
    ]
    wholes = [torch.randn(shape) for shape in ((8, 12), (7, 13), (2, 6, 3))]
    spread = [[distribute_tensor(whole, *layout, src_data_rank=None) for whole in wholes] for layout in layouts]
    expected = {f"{a}.{b}": tensor for a, tensors in enumerate(spread) for b, tensor in enumerate(tensors)}
    mine = copy.deepcopy(expected)

    with weights.Publisher(group=line.get_group()) as publisher, weights.Reader(publisher.handle) as reader:
        for tensors in spread:  # From each layout to each.
            torch._foreach_zero_([tensor.to_local() for tensor in mine.values()])
            reader.pull(mine, publisher.publish({name: tensors[int(name[-1])] for name in mine}))
            for name, tensor in mine.items():
                assert torch.equal(tensor.to_local(), expected[name].to_local()), (name, tensors[0].placements)
            torch.distributed.barrier()
        with pytest.raises(weft.InvalidArgument, match='"sum" has the placement P'):
            publisher.publish({"sum": DTensor.from_local(torch.ones(2), line, [Partial()])})


def check_training(grid, line):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    whole = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.ReLU(), torch.nn.Linear(16, 5))
    styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    trainer = fully_shard(parallelize_module(copy.deepcopy(whole), grid["tp"], styles), mesh=grid["dp"])
    server = parallelize_module(copy.deepcopy(whole), line, styles)
    inputs, group = torch.randn(3, 6), line.get_group()

    def train():
        trainer(inputs).sum().backward()
        with torch.no_grad():
            for parameter in trainer.parameters():
                parameter.to_local().sub_(parameter.grad.to_local(), alpha=0.1)

    with (
        weights.Publisher(group=group, keep=2) as publisher,
        weights.Reader(publisher.handle, group=group) as reader,
    ):
        for step in (1, 2):
            train()
            assert publisher.publish(trainer) == step == reader.pull(server, after=step - 1)
            for name, value in trainer.state_dict().items():
                assert torch.equal(value.full_tensor(), server.state_dict()[name].full_tensor()), name

        # One rank's failure is every rank's, and none of them changes its model.
        before = {name: value.to_local().clone() for name, value in server.state_dict().items()}
        train()
        publisher.publish(trainer)
        with pytest.raises(weights.Mismatch, match="stranger"):
            reader.pull(server.state_dict() | ({"stranger": torch.ones(1)} if group.rank() == 2 else {}), 3)
        assert all(torch.equal(value.to_local(), before[name]) for name, value in server.state_dict().items())

        # Three ranks come with version 3, and one with 4.
        if group.rank() != 0:
            assert reader.pull(server, progress=lambda *_: publisher.version == 3 and publisher.publish(trainer)) == 4
        else:
            publisher.publish(trainer)
            assert reader.pull(server, after=3) == 4
        torch.distributed.barrier()


def run_rank(rank, meeting):
    torch.distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=4)
    grid = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    line = torch.distributed.init_device_mesh("cpu", (4,))
    torch.manual_seed(0)
    check_dtensors(grid, line)
    check_training(grid, line)
    print("done", flush=True)
    os._exit(0)


if __name__ == "__main__":
    # The ranks share the cost of these.
    import torch.distributed.fsdp
    import torch.distributed.tensor.parallel

    torch.set_num_threads(1)
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), nprocs=4, start_method="fork")
    examples = re.findall(r"```python\n(.*?)```", Path(sys.argv[2]).read_text(), re.S)
    assert len(examples) >= 4
    exec("\n".join(examples), {})
