"""Official files, on disk and downloaded. Tiny stand-ins are served from a loopback port."""

import gzip
import hashlib
import http.server
import io
import shutil
import socket
import struct
import sys
import tarfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from research.data import download, load, local, official, sources
from research.errors import InputError

REAL_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
IMAGES = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
DIGITS = IMAGES[:, :28, :28, :1]


def idx_files(images, labels):
    arrays = (images[:4, ..., 0], labels[:4], images[4:, ..., 0], labels[4:])
    return {
        name: struct.pack(f">{1 + a.ndim}I", 0x800 + a.ndim, *a.shape) + a.tobytes()
        for name, a in zip(sources.MNIST.files, arrays, strict=True)
    }


def gzipped(files):
    return {f"{name}.gz": gzip.compress(content) for name, content in files.items()}


def dotted(files):
    return {name.replace("-idx", ".idx"): content for name, content in files.items()}


def archived(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return {"cifar-10-binary.tar.gz": buffer.getvalue()}


FILES = {
    "mnist": idx_files(DIGITS, np.arange(6, dtype=np.uint8)),
    "fashion_mnist": idx_files(~DIGITS, np.arange(1, 7, dtype=np.uint8)),
    "cifar10": {
        name: bytes([i]) + IMAGES[i].transpose(2, 0, 1).tobytes()
        for i, name in enumerate(sources.CIFAR10.files)
    },
}
PACKED = {name: (archived if name == "cifar10" else gzipped)(FILES[name]) for name in FILES}
PIXELS = {"mnist": DIGITS, "fashion_mnist": ~DIGITS, "cifar10": IMAGES}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def assert_loads(name, data_dir):
    data = load(name, data_dir)
    pixels = np.concatenate([data.x_train, data.x_test])
    np.testing.assert_array_equal(pixels, PIXELS[name], strict=True)
    labels = np.arange(6, dtype=np.int32) + (name == "fashion_mnist")
    np.testing.assert_array_equal(np.concatenate([data.y_train, data.y_test]), labels, strict=True)


def use_stand_ins(monkeypatch, port):
    def stand_in(source):
        files = {name: hashlib.md5(data).hexdigest() for name, data in FILES[source.name].items()}
        url = f"http://127.0.0.1:{port}/{source.name}"
        sha256 = tuple(hashlib.sha256(data).hexdigest() for data in PACKED[source.name].values())
        return replace(source, files=files, url=url, sha256=sha256)

    stand_ins = [stand_in(source) for source in sources.SOURCES]
    monkeypatch.setattr(local, "SOURCES", stand_ins)
    for source in stand_ins:
        monkeypatch.setattr(sources, source.name.upper(), source)


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Fails any test that looks up another host, even if the error is swallowed."""
    getaddrinfo, others = socket.getaddrinfo, []

    def guarded(host, *args, **kwargs):
        if host != "127.0.0.1":
            others.append(host)
            pytest.fail(f"looked up {host}")
        return getaddrinfo(host, *args, **kwargs)

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not others


@pytest.fixture
def offline(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, but not listening
        use_stand_ins(monkeypatch, closed.getsockname()[1])
        yield


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        _, name, filename = self.path.split("/")
        content = PACKED[name][filename]
        self.server.hits += 1
        self.send_response(self.server.status)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(self.server.damage(content) if "train" in filename else content)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hits, server.status, server.damage = 0, 200, bytes
        server.handle_error = lambda *args: None  # a client that gives up is no error
        use_stand_ins(monkeypatch, server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "folder", "pack"),
    [
        ("mnist", ".", dict),
        ("mnist", "mnist", gzipped),
        ("mnist", "mnist", dotted),
        ("mnist", "mnist", lambda files: gzipped(dotted(files))),
        ("mnist", "mnist", lambda files: {f"{name}.gz": data for name, data in files.items()}),
        ("mnist", "MNIST/raw", lambda files: files | gzipped(files)),
        ("mnist", "raw", dict),
        ("fashion_mnist", "FashionMNIST/raw", dict),
        ("fashion_mnist", "fashion-mnist", gzipped),
        ("cifar10", ".", dict),
        ("cifar10", "cifar-10-batches-bin", dict),
        ("cifar10", "cifar10/cifar-10-batches-bin", dict),
        ("cifar10", ".", archived),
        ("cifar10", "cifar10", archived),
    ],
)
def test_files_on_disk_are_used_as_they_are(offline, tmp_path, name, folder, pack):
    write(tmp_path / folder, pack(FILES[name]))
    before = set(tmp_path.rglob("*"))
    assert_loads(name, tmp_path)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(("name", "twin"), [("mnist", "fashion_mnist"), ("fashion_mnist", "mnist")])
def test_one_mnist_never_passes_for_the_other(offline, tmp_path, name, twin):
    write(tmp_path, FILES[twin])
    with pytest.raises(InputError, match=f"^{name} is not in"):
        load(name, tmp_path)

    write(tmp_path / name, FILES[twin])
    with pytest.raises(InputError, match=f"belongs to {twin}, not {name}"):
        load(name, tmp_path)

    write(tmp_path / name, FILES[name])
    assert_loads(name, tmp_path)
    assert_loads(twin, tmp_path)

    labels = "t10k-labels-idx1-ubyte"
    write(tmp_path / name, {labels: FILES[twin][labels]})
    with pytest.raises(InputError, match=f"{labels} belongs to {twin}"):
        load(name, tmp_path)


@pytest.mark.parametrize("damage", [flipped, lambda data: data[: len(data) // 2], lambda _: b""])
@pytest.mark.parametrize("form", [FILES, PACKED], ids=["plain", "packed"])
@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_a_damaged_file_is_named(offline, tmp_path, name, form, damage):
    filename, content = next(iter(form[name].items()))
    write(tmp_path, form[name] | {filename: damage(content)})
    with pytest.raises(InputError, match=f"{filename}.* is truncated or corrupt"):
        load(name, tmp_path)


def test_a_missing_file_is_named(offline, tmp_path):
    write(tmp_path, FILES["cifar10"])
    (tmp_path / "data_batch_3.bin").unlink()
    with pytest.raises(InputError, match=r"is missing data_batch_3\.bin"):
        load("cifar10", tmp_path)


def test_each_set_is_downloaded_once_without_tensorflow(server, tmp_path, capfd):
    for name in FILES:
        assert_loads(name, tmp_path)
    hits = server.hits
    for name in FILES:
        assert_loads(name, tmp_path)
    assert server.hits == hits
    assert files_under(tmp_path) == {Path(name, file) for name in PACKED for file in PACKED[name]}
    assert "tensorflow" not in sys.modules
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("status", "damage", "message"),
    [
        (200, flipped, "wrong checksum"),
        (200, lambda data: data[:10], "interrupted"),
        (404, bytes, "answered 404"),
        (503, bytes, "answered 503"),
    ],
)
def test_a_failed_download_leaves_nothing(server, tmp_path, capfd, caplog, status, damage, message):
    server.status, server.damage = status, damage
    with pytest.raises(InputError, match=message):
        load("mnist", tmp_path)
    assert not files_under(tmp_path)
    assert capfd.readouterr() == ("", "") and not caplog.records

    server.status, server.damage = 200, bytes
    assert_loads("mnist", tmp_path)


def test_a_stalled_transfer_times_out(server, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "SILENCE_SECONDS", 0.2)
    given_up = threading.Event()
    server.damage = lambda data: given_up.wait(10) or data
    with pytest.raises(InputError, match="stalled"):
        load("mnist", tmp_path)
    given_up.set()
    assert not files_under(tmp_path)


def test_no_network_fails_at_once(offline, tmp_path):
    start = time.monotonic()
    with pytest.raises(InputError, match=r"cannot be reached.*--data_dir.*cifar-10-binary"):
        load("cifar10", tmp_path)
    assert time.monotonic() - start < 10


def test_an_unwritable_data_dir(server, tmp_path):
    (tmp_path / "file").touch()  # unlike a permission, this stops root too
    with pytest.raises(InputError, match="cannot be written"):
        load("mnist", tmp_path / "file")
    assert server.hits == 0


def test_urls_and_checksums_are_those_that_tfds_registers():
    from tensorflow_datasets.core.download import checksums

    registered = checksums.get_all_url_infos()
    for source in sources.SOURCES:
        for name, sha256 in source.downloads.items():
            assert sha256 == registered[f"{source.url}/{name}"].checksum


@pytest.fixture
def real_data(monkeypatch):
    if not REAL_DATA.is_dir():
        pytest.skip(f"the real MNIST and CIFAR-10 files are not in {REAL_DATA}")
    monkeypatch.setattr(official, "download", lambda *args: pytest.fail("tried to download"))
    return REAL_DATA


def test_real_mnist(real_data, tmp_path):
    data = load("mnist", real_data)
    assert (data.x_train.shape, data.x_test.shape) == ((60_000, 28, 28, 1), (10_000, 28, 28, 1))
    assert data.y_train[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.x_train.mean() / 255 == pytest.approx(0.1307, abs=1e-4)

    shutil.copytree(real_data / "mnist", tmp_path / "FashionMNIST" / "raw")
    assert load("mnist", tmp_path / "FashionMNIST").digest == data.digest
    assert local.find_files(sources.FASHION_MNIST, tmp_path) == {}


def test_real_cifar10(real_data):
    data = load("cifar10", real_data)
    assert (data.x_train.shape, data.x_test.shape) == ((50_000, 32, 32, 3), (10_000, 32, 32, 3))
    assert np.bincount(data.y_train).tolist() == [5000] * 10
    means = data.x_train.mean(axis=0).mean(axis=(0, 1)) / 255
    np.testing.assert_allclose(means, [0.4914, 0.4822, 0.4465], atol=1e-4)
