"""Training in two processes."""

import pytest
from support import output_of, start_python

CODE = """
    import copy, os, torch, finegemm as fg
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", "file://" + os.environ["MEETING"], world_size=2, rank=rank)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.router = torch.nn.Linear(200, 128), torch.nn.Linear(128, 4)
            self.experts = fg.nn.Experts(4, 128, 128)

        def forward(self, x):
            weights, ids = self.router(x := self.linear(x)).softmax(1).topk(2)
            return self.experts(x, ids, weights).square().sum()

    torch.manual_seed(0)
    alone, batches = fg.convert(Model(), training=True), torch.randn(2, 2, 40, 200)
    model = copy.deepcopy(alone)
    model.linear.keeps_weights = model.experts.keeps_weights = rank == 0
    if os.environ["HOW"] == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        mesh = dist.init_device_mesh("cpu", (2,))
        for part in model.linear, model.experts, model:
            fully_shard(part, mesh=mesh)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (alone, model)]
    for step in batches:
        for x in step:
            (alone(x) / 2).backward()
        model(step[rank]).backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    model.load_state_dict(state := copy.deepcopy(model.state_dict()))
    whole = {name.removeprefix("module."): getattr(x, "full_tensor", x.clone)() for name, x in state.items()}
    (gathered := fg.convert(Model(), training=True)).load_state_dict(whole)
    torch.testing.assert_close(gathered.state_dict(), alone.state_dict())
    dist.destroy_process_group()
    print("same", flush=True)
    os._exit(0)  # gloo's threads can abort an ordinary exit
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_two_processes_learn_what_one_would(tmp_path, how):
    shared = {"HOW": how, "MEETING": tmp_path / "meeting", "CUDA_VISIBLE_DEVICES": ""}
    for process in [start_python(CODE, RANK=rank, **shared) for rank in range(2)]:
        assert output_of(process).endswith("same")
