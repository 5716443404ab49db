"""Where the official data sets come from, and how to recognise their files."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Source:
    """One official data set.

    Attributes:
      name: Its value of `data.name`, and the name of its folder.
      credit: Whom to cite for it.
      files: The MD5 of each file's uncompressed content, which no way of packing it changes.
      url: The folder on the server that has the downloads.
      sha256: The checksum of each download, as tensorflow-datasets registers it.
      archive: The tar file in which all the files come. Without one, each comes gzipped.
      aliases: Other names that its folder may have.
    """

    name: str
    credit: str
    files: dict[str, str]
    url: str
    sha256: tuple[str, ...]
    archive: str | None = None
    aliases: tuple[str, ...] = ()

    @property
    def downloads(self) -> dict[str, str]:
        """The name and the checksum of each file to fetch from `url`."""
        names = [self.archive] if self.archive else [f"{name}.gz" for name in self.files]
        return dict(zip(names, self.sha256, strict=True))


MNIST = Source(
    name="mnist",
    credit="MNIST: LeCun, Cortes and Burges; CC BY-SA 3.0.",
    files={
        "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
        "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
        "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
        "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
    },
    url="https://storage.googleapis.com/cvdf-datasets/mnist",
    sha256=(
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
)

FASHION_MNIST = Source(
    name="fashion_mnist",
    credit="Fashion-MNIST: Xiao, Rasul and Vollgraf (Zalando), 2017.",
    files={
        "train-images-idx3-ubyte": "f4a8712d7a061bf5bd6d2ca38dc4d50a",
        "train-labels-idx1-ubyte": "9018921c3c673c538a1fc5bad174d6f9",
        "t10k-images-idx3-ubyte": "8181f5470baa50b63fa0f6fddb340f0a",
        "t10k-labels-idx1-ubyte": "15d484375f8d13e6eb1aabb0c3f46965",
    },
    url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    sha256=(
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
    aliases=("fashion",),
)

CIFAR10 = Source(
    name="cifar10",
    credit='CIFAR-10: Krizhevsky, "Learning Multiple Layers of Features from Tiny Images", 2009.',
    files={
        "data_batch_1.bin": "5dd7e06a14cb22eb9f671a540d1b7c25",
        "data_batch_2.bin": "5ea93a67294ea407fff1d09f752e9692",
        "data_batch_3.bin": "942cd6a4bcdd0dd3c604fbe906cb4421",
        "data_batch_4.bin": "ae636b3ba5c66a11e91e8cb52e771fcb",
        "data_batch_5.bin": "53f37980c15c3d472c316c40844f3f0d",
        "test_batch.bin": "803d5f7f4d78ea53de84dbe85f74fb6d",
    },
    url="https://www.cs.toronto.edu/~kriz",
    sha256=("c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",),
    archive="cifar-10-binary.tar.gz",
    aliases=("cifar-10-batches-bin", "cifar-10-binary"),
)

SOURCES = (MNIST, FASHION_MNIST, CIFAR10)
