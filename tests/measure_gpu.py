"""`make gpu`: run the GPU tests, time training beside plain loops, and write a record."""

import argparse
import json
import math
import os
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from cbm_sanity.common.cores import usable_cores
from cbm_sanity.common.files import check_writable, write_text
from cbm_sanity.data import ConceptDataset, ImageFiles, shapes
from cbm_sanity.experiments.record import current_commit
from cbm_sanity.experiments.run import hardware
from cbm_sanity.models.architecture import small_cnn, timm_backbone
from cbm_sanity.training import train
from cbm_sanity.training.devices import choose_device, forward, place
from cbm_sanity.training.feeds import PictureFeed, workers_kept

SPEED_UP_AIM, SHARE_AIM = 3, 0.9


@dataclass(frozen=True)
class Size:
    "How much is trained. The defaults are shapes and CUB as they are."

    n_shapes: int = 2000
    shapes_epochs: int = 10
    shapes_rounds: int = 3
    n_photographs: int = 4794
    image_size: int = 299
    batch_size: int = 32
    bare_steps: int = 100
    protocol_seconds: int = 150  # long enough to include one large checkpoint


TOY = Size(
    128, 1, 1, n_photographs=4, image_size=75, batch_size=4, bare_steps=1, protocol_seconds=0
)


def timed(work, device):
    "The result of some work and its seconds, once the device has finished it."
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda device: None
    wait(device)
    start = time.perf_counter()
    result = work()
    wait(device)
    return result, time.perf_counter() - start


class Examples(Dataset):
    def __init__(self, data, transform):
        self.data, self.transform = data, transform

    def __len__(self):
        return len(self.data)

    def __getitem__(self, row):
        picture = self.transform(self.data.picture(row))
        return picture, torch.tensor(self.data.concepts[row]), self.data.labels[row]


class PlainCBM:
    "A joint CBM as most research code trains it. `fast` gives it our precision, layout and Adam."

    def __init__(self, backbone, n_features, data, rates, device, *, fast=False):
        n_concepts, n_classes = len(data.concept_names), len(data.class_names)
        detector = nn.Sequential(backbone, nn.Linear(n_features, n_concepts))
        self.detector = place(detector, device) if fast else detector.to(device)
        self.head = nn.Linear(n_concepts, n_classes).to(device)
        parts = zip((self.detector, self.head), rates, strict=True)
        groups = [{"params": part.parameters(), "lr": rate} for part, rate in parts]
        self.optimizer = torch.optim.Adam(groups, fused=fast or None)
        self.device, self.fast = device, fast

    def loss(self, pictures, concepts, labels):
        logits = forward(self.detector, pictures) if self.fast else self.detector(pictures)
        label_loss = F.cross_entropy(self.head(logits.sigmoid()), labels)
        return label_loss + F.binary_cross_entropy_with_logits(logits, concepts)

    def fit(self, batches):
        for batch in batches:
            loss = self.loss(*(part.to(self.device) for part in batch))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()

    @torch.no_grad()
    def accuracy(self, data):
        pictures, _, labels = next(iter(data.loader(batch_size=len(data))))
        logits = self.head(self.detector.eval()(pictures.to(self.device)).sigmoid())
        return (logits.argmax(dim=1).cpu() == labels).float().mean().item()


class ResidentLoader:
    "Shuffled batches of a data set that is held on the device."

    def __init__(self, data, batch_size, device):
        whole = next(iter(data.loader(batch_size=len(data))))
        self.parts = [part.to(device) for part in whole]
        self.n_rows, self.batch_size, self.device = len(data), batch_size, device

    def __iter__(self):
        for rows in torch.randperm(self.n_rows, device=self.device).split(self.batch_size):
            yield [part[rows] for part in self.parts]


@contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory() as path, mock.patch.dict(os.environ, CBM_SANITY_CACHE=path):
        yield


def small_models(size, device):
    "Five seeds on shapes. Each way is warmed up once, and then they take turns for some rounds."
    data = shapes(n_train=size.n_shapes)

    def plain(epochs, loader):
        accuracies = []
        for seed in range(5):
            torch.manual_seed(seed)
            model = PlainCBM(small_cnn((3, 32, 32)), 128, data, (4e-3, 2e-2), device)
            for _ in range(epochs):
                model.fit(loader)
            accuracies.append(model.accuracy(data.test))
        return np.mean(accuracies)

    def ours(epochs, together):
        with empty_cache():
            ensemble = train(data, epochs=epochs, together=together, device=str(device))
            return (ensemble.predict().argmax(axis=2) == data.test.labels).mean()

    examples = Examples(data.train, transforms.ToTensor())
    ways = {
        "plain": partial(plain, loader=DataLoader(examples, 64, shuffle=True)),
        "plain_resident": partial(plain, loader=ResidentLoader(data.train, 64, device)),
        "one_by_one": partial(ours, together=False),
        "together": partial(ours, together=True),
    }
    for way in ways.values():
        way(epochs=1)
    rounds = [
        {name: timed(partial(way, size.shapes_epochs), device) for name, way in ways.items()}
        for _ in range(size.shapes_rounds)
    ]
    figures = {}
    for name in ways:
        accuracies, seconds = zip(*(turns[name] for turns in rounds), strict=True)
        figures[f"{name}_seconds"] = float(np.median(seconds))
        figures[f"{name}_rounds"] = list(seconds)
        figures[f"{name}_accuracy"] = float(np.mean(accuracies))
    speed_up = figures["plain_seconds"] / figures["together_seconds"]
    return figures | {"speed_up": speed_up, "aim": SPEED_UP_AIM, "met": speed_up >= SPEED_UP_AIM}


def stand_in_birds(count, folder):
    "JPEG files of CUB's usual 500 × 375 px, smooth with some grain, and random annotations."
    rng = np.random.default_rng(0)
    smooth = Image.fromarray(rng.integers(200, size=(50, 50, 3), dtype=np.uint8))
    grain = rng.integers(32, size=(1500, 1500, 3), dtype=np.uint8)
    scene = np.asarray(smooth.resize((1500, 1500))).clip(max=223) + grain
    paths = [folder / f"{row}.jpg" for row in range(count)]
    for path, (top, left) in zip(paths, rng.integers(1000, size=(count, 2)), strict=True):
        Image.fromarray(scene[top : top + 375, left : left + 500]).save(path, quality=90)
    concepts, labels = rng.integers(2, size=(count, 112)), rng.integers(200, size=count)
    species = [f"species {number}" for number in range(200)]
    return ConceptDataset(ImageFiles(paths), concepts, labels, class_names=species)


def feed_rate(data, size, device):
    "Pictures a second that our workers decode and bring to the card, with nothing to train."
    feed = PictureFeed(data, (3, size.image_size, size.image_size), device, augment=True)
    batches = torch.arange(len(data)).split(size.batch_size)

    def one_pass():
        return sum(map(len, feed.batches(batches, training=True)))

    with workers_kept(feed):
        one_pass()
        count, seconds = timed(one_pass, device)
    return count / seconds


def paper_protocol(size, device, folder):
    "Pictures a second for Inception-v3. Ours is a whole call of `train`, with all its set-up."
    data = stand_in_birds(size.n_photographs, folder)
    steps = [transforms.RandomResizedCrop(size.image_size), transforms.RandomHorizontalFlip()]
    examples = Examples(data, transforms.Compose([*steps, transforms.ToTensor()]))
    workers = min(8, usable_cores()) if device.type == "cuda" else 0
    loader = DataLoader(examples, size.batch_size, shuffle=True, num_workers=workers)
    batch = [part.to(device) for part in next(iter(loader))]

    def warm_model(fast):
        backbone = timm_backbone("inception_v3", pretrained=False)
        model = PlainCBM(backbone, 2048, data, (1e-4, 1e-3), device, fast=fast)
        model.fit([batch] * math.ceil(size.bare_steps / 10))
        return model

    plain = warm_model(fast=False)
    plain_rate = len(data) / timed(lambda: plain.fit(loader), device)[1]
    batch[0] = batch[0].contiguous(memory_format=torch.channels_last)
    bare = warm_model(fast=True)
    _, seconds = timed(lambda: bare.fit([batch] * size.bare_steps), device)
    bare_rate = size.bare_steps * size.batch_size / seconds
    rates = {"plain_rate": plain_rate, "bare_rate": bare_rate}
    rates["feed_rate"] = feed_rate(data, size, device)
    expected_rate = min(bare_rate, rates["feed_rate"])
    epochs = 1 + int(size.protocol_seconds * expected_rate / len(data))
    options = {"epochs": epochs, "image_size": size.image_size, "batch_size": size.batch_size}
    options |= {"preset": "paper", "pretrained": False, "seeds": 0, "device": str(device)}
    rate = epochs * len(data) / timed(lambda: train(data, **options), device)[1]
    rates |= {"rate": rate, "epochs": epochs}
    share = rate / bare_rate
    return rates | {"share_of_bare": share, "aim": SHARE_AIM, "met": share >= SHARE_AIM}


def run_tests(device):
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("test_gpu.py")]
    with tempfile.TemporaryDirectory() as folder:
        report, environment = f"{folder}/tests.xml", os.environ | {"GPU_TEST_DEVICE": str(device)}
        status = subprocess.call([*command, f"--junitxml={report}"], env=environment)
        suite = ElementTree.parse(report).find("testsuite")
    counts = {name: int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")}
    return {"passed": status == 0} | counts


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-record.json"))
    flags = parser.parse_args(arguments)
    try:
        device = choose_device(flags.device)
    except ValueError as error:
        sys.exit(
            f"No usable CUDA card, so nothing was tested or measured. {error}\n"
            "To try this command at a toy size without a card: make gpu DEVICE=cpu"
        )
    check_writable(flags.out.parent)
    size = TOY if device.type == "cpu" else Size()
    record = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": current_commit() or os.environ.get("COMMIT"),  # for a copy without its history
        "hardware": hardware(device),
        "cores": usable_cores(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "timm": timm.__version__,
        "is_toy": size is TOY,
        "size": asdict(size),
    }
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CBM_SANITY_CACHE"] = f"{folder}/cache"
        parts = {
            "tests": lambda: run_tests(device),
            "small_models": lambda: small_models(size, device),
            "paper_protocol": lambda: paper_protocol(size, device, Path(folder)),
        }
        for name, part in parts.items():
            figures, seconds = timed(part, device)
            if size is TOY:
                figures.pop("met", None)  # the aims are for a card
            record[name] = figures | {"duration": seconds}
            write_text(flags.out, json.dumps(record, indent=2) + "\n")  # a later part may fail
            shown = {k: round(v, 3) if isinstance(v, float) else v for k, v in record[name].items()}
            print(f"{name}: {shown}", flush=True)
    print(f"The record is {flags.out}.")
    if size is TOY:
        print("This was a toy run on a CPU. Its figures say nothing about a GPU.")
    return 0 if record["tests"]["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
