import io
import sys
import tarfile
from hashlib import md5

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from cbm_sanity import swap_test
from cbm_sanity.data import cub
from cbm_sanity.data.archives import fetch_archive
from cbm_sanity.data.cub import ATTRIBUTE_IDS
from cbm_sanity.training import train

# (present, certainty) for attribute 2. Images 1-4 and 6-9 are for training, 5 and 10 for testing.
ANSWERS = [(1, 3), (0, 1), (0, 1), (0, 4), (0, 4), (1, 1), (0, 2), (0, 3), (1, 4), (1, 4)]


@pytest.fixture
def folder(tmp_path):
    "Two classes of five images in the official layout."
    root = tmp_path / "cub" / "CUB_200_2011"
    (root / "images").mkdir(parents=True)
    (root / "attributes").mkdir()
    images = range(1, 11)
    files = {
        "../attributes.txt": [f"{a} attribute::{a}" for a in range(1, 313)],
        "classes.txt": ["1 001.Ani", "2 002.Cowbird"],
        "images.txt": [f"{i} {i}.jpg" for i in images],
        "image_class_labels.txt": [f"{i} {1 + (i > 5)}" for i in images],
        "train_test_split.txt": [f"{i} {int(i % 5 > 0)}" for i in images],
        "attributes/image_attribute_labels.txt": [
            f"{i} {a} {present * (a == 2)} {certainty if a == 2 else 3} {'0  ' * (i == 2)}1.509"
            for i, (present, certainty) in zip(images, ANSWERS, strict=True)
            for a in range(1, 313)
        ],
    }
    for name, lines in files.items():
        (root / name).write_text("\n".join(lines) + "\n")
    for i in images:
        Image.new("L" if i == 1 else "RGB", (24, 20), i).save(root / "images" / f"{i}.jpg")
    return root


def test_vote_skips_invisible_answers_and_ties_are_present(folder):
    data = cub(folder, val_ids=[9])
    assert data.concepts[:, 0].tolist() == [1] * 5 + [0] * 5
    assert not data.concepts[:, 1:].any() and not data.notes
    assert data.class_names == ("Ani", "Cowbird") and data.concept_names[0] == "attribute::2"


def test_per_image_concepts_are_missing_where_not_visible(folder):
    first = cub(folder, concepts="image").concepts[:, 0]
    np.testing.assert_array_equal(first, [1, np.nan, np.nan, 0, 0, 1, 0, 0, 1, 1])


@pytest.mark.parametrize("place", [".", "attributes"])
def test_either_folder_and_every_place_of_the_names(folder, place):
    before = cub(folder.parent).fingerprint
    (folder.parent / "attributes.txt").rename(folder / place / "attributes.txt")
    assert cub(folder).fingerprint == before


def test_bad_folders_and_ids_are_named(folder, tmp_path):
    with pytest.raises(FileNotFoundError, match="is not CUB-200-2011"):
        cub(tmp_path / "elsewhere")
    with pytest.raises(ValueError, match="test images: 5"):
        cub(folder, val_ids=[5])
    with pytest.raises(ValueError, match="Valid: Ani, Cowbird"):
        cub(folder, classes=["Ani", "Crow"])
    path = folder / "images" / "3.jpg"
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=r"Cannot read the image .*3\.jpg"):
        train(cub(folder, val_ids=[1, 6]), backbone="cnn", seeds=0, epochs=1)


def test_paper_preset_runs_with_random_weights(folder):
    small = {"pretrained": False, "epochs": 1, "image_size": 75}
    ensemble = train(cub(folder), preset="paper", regime="reliability", seeds="0,1", **small)
    assert (ensemble.recipe.lr, ensemble.recipe.head_lr, ensemble.recipe.augment) == (
        1e-4,
        1e-3,
        True,
    )
    assert swap_test(ensemble.readout()).accuracy.shape == (2, 2)
    full_size = train(cub(folder), preset="paper", seeds=0, pretrained=False, epochs=1)
    assert full_size.architecture.image_size == 299 and full_size.readout().probs.shape == (
        1,
        2,
        112,
    )


def test_real_birds(real_data):
    tables = real_data / "cub-tables"
    with pytest.warns(UserWarning, match="class table at 50%"):
        data = cub(real_data / "cub30", val_ids=tables / "validation_image_ids.txt")
    listed = pd.read_csv(tables / "concepts_112.csv")
    assert listed["attribute_id"].tolist() == list(ATTRIBUTE_IDS)
    assert listed["name"].tolist() == list(data.concept_names)
    assert (len(data.train) + len(data.val), len(data.test)) == (900, 801)
    votes = pd.read_csv(tables / "class_concepts_112.csv", index_col=0).to_numpy()
    assert (data.concepts == votes[data.labels]).mean() > 0.94
    assert data.class_names[3] == "Groove_billed_Ani"


def archive(fill):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        fill(tar)
    return buffer.getvalue()


@pytest.mark.parametrize("ranges", [True, False])
def test_download_resumes_and_happens_once(folder, server, monkeypatch, ranges):
    (folder / "padding").write_bytes(np.random.default_rng(0).bytes(300_000))
    server.body, server.cut, server.ranges = (
        archive(lambda tar: tar.add(folder.parent, ".")),
        100_000,
        ranges,
    )
    module = sys.modules["cbm_sanity.data.cub"]
    monkeypatch.setattr(module, "ARCHIVE_URL", server.url)
    monkeypatch.setattr(module, "ARCHIVE_MD5", md5(server.body).hexdigest())
    with pytest.raises(ConnectionError, match="Run again to resume"):
        cub()
    assert cub().fingerprint == cub().fingerprint == cub(folder).fingerprint
    assert len(server.asked) == 2 and server.asked[1] > 0


def test_wrong_checksum_keeps_nothing(server, cache):
    server.body = b"not the archive"
    with pytest.raises(ValueError, match="checksum"):
        fetch_archive(server.url, "0" * 32)
    assert {path.suffix for path in (cache / "data").iterdir()} <= {".lock"}


@pytest.mark.parametrize(
    ("name", "kind"), [("../outside", tarfile.REGTYPE), ("link", tarfile.SYMTYPE)]
)
def test_unsafe_archives_are_refused(server, cache, name, kind):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, "../outside"
    server.body = archive(lambda tar: tar.addfile(member))
    with pytest.raises(ValueError, match="Refused to unpack"):
        fetch_archive(server.url, md5(server.body).hexdigest())
    assert {path.suffix for path in (cache / "data").iterdir()} <= {".lock", ".part"}
