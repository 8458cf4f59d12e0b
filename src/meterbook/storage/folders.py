"""A folder that every machine can reach: a shared disk, or a store such as s3://."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import file_digest
from typing import Any

from msgspec import Struct


class Folder(Struct, frozen=True):
    address: str

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.address.rstrip('/')}/{name}")

    @property
    def uri(self) -> str:
        return self.address if "://" in self.address else f"file://{self.address}"

    def _opened(self) -> tuple[Any, str]:
        from pyarrow import fs

        if "://" not in self.address:
            return fs.LocalFileSystem(), self.address
        found: tuple[Any, str] = fs.FileSystem.from_uri(self.address)
        return found

    def make(self) -> "Folder":
        system, path = self._opened()
        system.create_dir(path)
        return self

    def remove(self) -> None:
        system, path = self._opened()
        with suppress(FileNotFoundError):
            system.delete_dir(path)

    def names(self) -> list[str]:
        """Of its finished files. A name that starts with . or _ is one that is being written."""
        from pyarrow import fs

        system, path = self._opened()
        listed = system.get_file_info(fs.FileSelector(path, allow_not_found=True))
        return sorted(it.base_name for it in listed if it.is_file and it.base_name[0] not in "._")

    def open(self, name: str) -> Any:
        system, path = self._opened()
        return system.open_input_stream(f"{path}/{name}", compression=None)

    def lines(self, *names: str) -> Iterator[bytes]:
        """Of those files, or of them all."""
        for name in names or self.names():
            with io.BufferedReader(self.open(name), 1 << 20) as file:
                yield from (line.removesuffix(b"\n") for line in file)

    @contextmanager
    def writing(self, name: str) -> Iterator[Any]:
        """The file appears whole, or not at all."""
        system, path = self.make()._opened()
        with system.open_output_stream(f"{path}/.{name}", None, 1 << 20) as file:
            yield file
        system.move(f"{path}/.{name}", f"{path}/{name}")

    def write(self, name: str, lines: Iterable[bytes]) -> None:
        with self.writing(name) as file:
            for line in lines:
                file.write(line + b"\n")

    def delete(self, name: str) -> None:
        system, path = self._opened()
        system.delete_file(f"{path}/{name}")

    def checksums(self) -> dict[str, str]:
        found = {}
        for name in self.names():
            with io.BufferedReader(self.open(name)) as file:
                found[name] = file_digest(file, "sha256").hexdigest()
        return found

    def sealed(self) -> dict[str, str]:
        """Its checksums, once its files are durable. An object store sees to that by itself."""
        if (found := self.checksums()) and "://" not in self.address:
            for name in (*found, ".", "..", "../.."):
                os.fsync(descriptor := os.open(f"{self.address}/{name}", os.O_RDONLY))
                os.close(descriptor)
        return found
