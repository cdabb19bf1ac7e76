"""Two processes on loopback, each with half of the batch, train as one process does on all of it."""

import datetime
import os
import sys
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tritongru.launch.kernel import Kernel
from tritongru.tuning import selfcheck

from ..support import DEVICE, ON_GPU
from .support import BACKWARD, FORWARD, sandwiches, sequence

WORLD = 2
# FSDP2 needs NCCL for CUDA tensors, and NCCL a GPU for each process.
STRATEGIES = ["ddp"] if ON_GPU else ["ddp", "fsdp2"]


def problem():
    torch.manual_seed(0)
    return *sandwiches(), sequence(2, WORLD, requires_grad=False)


def train(model, x):
    optimiser = torch.optim.SGD(model.parameters(), 1.0)
    for _ in range(2):
        optimiser.zero_grad()
        model(x).sin().mean().backward()
        optimiser.step()


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    patience = datetime.timedelta(seconds=200)
    distributed.init_process_group("gloo", f"file://{folder}/store", patience, WORLD, rank)
    for strategy in STRATEGIES:
        model, _, x = problem()
        if strategy == "fsdp2":
            mesh = distributed.init_device_mesh(DEVICE, (WORLD,))
            fully_shard(model.gru, mesh=mesh)
        wrapped = DistributedDataParallel(model) if strategy == "ddp" else fully_shard(model, mesh=mesh)
        spy = mock.patch.object(Kernel, "launch", autospec=True, side_effect=Kernel.launch)
        with spy as launch, mock.patch.object(selfcheck, "check"):
            train(wrapped, x[:, [rank]])
        weights = [p.full_tensor() if strategy == "fsdp2" else p.data for p in model.parameters()]
        specs = [call.args[0].spec for call in launch.call_args_list]
        passes = [(s.engine, "backward" if s.backward else "forward") for s in specs if s.engine != "products"]
        torch.save((weights, passes), f"{folder}/{strategy}{rank}.pt")
    distributed.destroy_process_group()
    os._exit(0)  # the results are saved, and a native thread that outlives the interpreter would abort the process


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    torch.multiprocessing.spawn(worker, (folder,), WORLD)
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_processes_train_as_one(strategy, trained):
    _, theirs, x = problem()
    train(theirs, x)
    for rank in range(WORLD):
        weights, passes = torch.load(trained / f"{strategy}{rank}.pt")
        assert_close(weights, list(theirs.parameters()))
        assert passes == [FORWARD, BACKWARD] * 2
