"""Which reader a `--data` value needs."""

from pathlib import Path

from bplat.data.folders import read_folders
from bplat.data.lists import read_csv, read_domainnet
from bplat.data.samples import Dataset
from bplat.errors import BplatError


def open_dataset(source: str | Path, *, need_train: bool = True) -> Dataset:
    """With `need_train` off, a reader may leave out a training split that is costly to open."""
    dataset = _read(Path(source), need_train)
    if not any(dataset.splits.values()):
        raise BplatError(f"{source} has no labelled images")
    return dataset


def _read(path: Path, need_train: bool) -> Dataset:
    if not path.exists():
        name = str(path).lower().replace("-", "")
        if name not in ("cifar10", "cifar100"):
            raise BplatError(f"no such file or folder: {path}")
        from bplat.data.cifar import read_cifar

        return read_cifar(name)

    suffix = "" if path.is_dir() else path.suffix.lower()
    if shards := [path] if suffix == ".parquet" else _shards(path):
        from bplat.data.parquet import read_parquet

        return read_parquet(path, shards, need_train)
    if suffix in (".csv", ".tsv"):
        return read_csv(path)
    if suffix == ".txt":
        return read_domainnet(path)
    if not path.is_dir():
        raise BplatError(f"{path} is not a folder, a .parquet or .csv file, or a DomainNet .txt list")
    if lists := sorted(path.glob("*_train.txt")):
        if len(lists) > 1:
            raise BplatError(f"{path} has several lists: pass one of {', '.join(file.name for file in lists)}")
        return read_domainnet(lists[0])
    return read_folders(path)


def _shards(path: Path) -> list[Path]:
    found = [*path.glob("*.parquet")] or [*path.glob("*/*.parquet")]
    return sorted(shard for shard in found if not shard.name.startswith("."))
