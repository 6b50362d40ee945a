"""Things that scripts do with a GPU and with their files. test_forecast_command.py forecasts it."""

import copy
import glob
import json
import math
import os
import pickle
import shutil
import subprocess
import threading
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

GPU = torch.device("cuda", 0)

# Devices.
assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (7, 5)
model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
weight = model[1].weight = model[0].weight
model.to("cuda")
assert model[0].weight is weight is model[1].weight and weight.is_cuda and not weight.is_meta
x = torch.randn(4, 8, device="cuda", generator=torch.Generator("cuda"))
assert x.cuda() is x and x.data_ptr() == x[0].data_ptr() != weight.data_ptr()
with torch.device("meta"):
    empty = nn.Linear(4, 4)
assert empty.weight.is_meta and empty.to_empty(device=0).weight.device == GPU
with torch.device("cuda"):
    assert nn.LSTM(8, 8)(x[None])[0].device == torch.tensor([1]).device == GPU
assert copy.deepcopy(model)(x).device == torch.compile(model)(x).device == torch.vmap(model)(x).device == GPU
assert (
    torch.cuda.FloatTensor([1.5]).tolist() == [1.5] and x.cpu().type_as(x).type() == "torch.cuda.FloatTensor"
)
with torch.autocast("cuda"):
    loss = checkpoint(lambda x: model(x.cuda()).pow(2).sum(), x, use_reentrant=False)
loss.backward()
assert weight.grad.device == GPU and model.cpu()[0].weight.grad.is_cpu
moved = []
thread = threading.Thread(target=lambda: moved.append(torch.ones(2).pin_memory().cuda().device))
thread.start()
thread.join()
assert moved == [GPU]

# Values that depend on no weight are known.
schedule = torch.linspace(9, 0, 10).cuda()
schedule[:2] += 10
assert (schedule == 7).nonzero().item() == 2 and schedule[[0, 3]].cpu().numpy().tolist() == [19, 6]
assert math.isfinite(loss.item()) and json.dumps(loss.item(), indent=1) and f"{loss:.2f}" == "?"
assert loss.detach().cpu().numpy() == 1

# What is too large to make on the host takes no memory there, nor on the GPU until it is moved.
mask = torch.ones(2**18, 2**18, dtype=torch.bool).tril()
assert mask.is_cpu and torch.cuda.max_memory_allocated() < 2**30
mask = mask.cuda()

# It sees its own changes to files.
Path("run/a").mkdir(parents=True)
torch.save(model.state_dict(), "run/a/model.pt")
assert list(torch.load("run/a/model.pt", map_location="cuda")) == list(model.state_dict())
torch.save(torch.arange(3), "run/step.pt")
assert torch.load("run/step.pt", map_location="cuda").tolist() == [0, 1, 2]
numpy.save("kept/array.npy", numpy.ones(2))
with open("kept/log.txt", "a") as log:
    log.write(" and new")
with open("link", "wb") as file:
    pickle.dump(x, file)
os.rename("kept", "moved")
shutil.copytree("moved", "run/b")
os.remove("moved/best.pt")
assert Path("run/b/log.txt").read_text() == "old and new" and not os.path.exists("kept")
os.chdir("run")
assert sorted(glob.glob("../moved/*")) == ["../moved/array.npy", "../moved/log.txt"]
os.chdir("..")
if os.environ["HAS_LANDLOCK"] == "True":
    assert subprocess.run("rm kept/best.pt || echo > kept/log.txt", shell=True).returncode

while True:
    model.cuda()(x).sum().item()
